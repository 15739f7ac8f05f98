"""Runs the PTX of specjax's kernels in NumPy, an entry of each register to a CUDA thread.

The interpreter runs a kernel as it was written. This runs what the compiler made of it, and so
shows a miscompilation, and a race among the threads of one program. It knows only the
instructions that these kernels compile to, and only branches that all threads take together.
"""

import operator
import re

import jax.numpy as jnp
import numpy as np

THREADS = 128
_THREAD = np.arange(THREADS)
_SPACE = 40  # an address is a buffer's number, shifted by this, plus an offset
_HALVES = {"bf16": jnp.bfloat16, "f16": np.float16}
_OPERAND = re.compile(r"\{[^}]*\}|[^,\s]+")

_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}
_COMPARISONS["ne"] = lambda a, b: (a < b) | (a > b)
_COMPARISONS["num"] = lambda a, b: (a == a) & (b == b)
_COMPARISONS |= {
    f"{name}u": lambda a, b, ordered=ordered: ordered(a, b) | (a != a) | (b != b)
    for name, ordered in _COMPARISONS.items()
}
_ARITHMETIC = {
    "add": np.add, "sub": np.subtract, "neg": np.negative, "abs": np.abs, "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c, "min": np.minimum, "max": np.maximum, "rem": np.fmod,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": np.invert,
    "shl": np.left_shift, "shr": np.right_shift, "mov": np.copy, "cvta": np.copy,
    "rcp": np.reciprocal, "ex2": np.exp2,
}  # fmt: skip


class Unsupported(NotImplementedError):
    """The kernel may be sound, but is beyond this emulator."""


def _dtype(name):
    if name == "pred":
        return np.dtype(bool)
    if not re.fullmatch(r"[bus](8|16|32|64)|f32", name):
        raise Unsupported(f"the type {name}")
    return np.dtype(f"{dict(b='u', s='i').get(name[0], name[0])}{int(name[1:]) // 8}")


def _listed(operand):
    return re.findall(r"[^{},\s]+", operand)


def _parameters(dump):
    """Which of the call's buffers each of the kernel's parameters is. The host's code says."""
    host = re.search(r"define void @\w+_mosaic_gpu\(ptr %0, ptr %1\).*?^}", dump, re.S | re.M)[0]
    places = {"%1": 0} | dict(re.findall(r"(%\d+) = getelementptr ptr, ptr %1, i32 (\d+)", host))
    loads = dict(re.findall(r"(%\d+) = load ptr, ptr (%\d+)", host))
    stored = re.findall(r"store ptr (%\d+)", host)
    return [int(places[loads[value]]) for value in stored if value in loads]


def _shared_bytes(dump):
    """The launch's tenth number, after three each for the grid, the cluster and the block."""
    call = re.search(r"call .*@mosaic_gpu_(?:launch_kernel|build_kernel_spec)\((.*)", dump)[1]
    return int(re.findall(r"i32 (\d+)", call)[9])


def _parse(dump):
    """Instructions as (guard, the words of the opcode, operands), and where the labels are."""
    body = re.sub(r"//.*", "", dump[dump.index(".entry") : dump.index("$L__func_end")])
    # LLVM may widen an aligned load past a buffer's end, and then says which bytes it uses.
    body = re.sub(r'\.pragma "used_bytes_mask (\w+)";(?:\s*\.loc.*)*\s*(ld.*);', r"\2, \1;", body)
    instructions, labels = [], {}
    for line in map(str.strip, body.splitlines()):
        if line.endswith(":"):
            labels[line[:-1]] = len(instructions)
        elif match := re.fullmatch(r"(?:@(\S+)\s+)?([a-z][\w.:]*)\s*(.*);", line):
            instructions.append((match[1], match[2].split("."), _OPERAND.findall(match[3])))
    return instructions, labels


def run(dump, programs, buffers):
    """Launches a kernel on its operands and results: flat uint8 arrays, of which two may be one."""
    instructions, labels = _parse(dump)
    parameters = [buffers[i] for i in _parameters(dump)]
    shared = _shared_bytes(dump)
    for number in reversed(range(programs)):  # the interpreter takes them in the other order
        program, counter = _Program(number, shared, parameters), 0
        while instructions[counter][1] != ["ret"]:
            guard, opcode, operands = instructions[counter]
            counter += 1
            if guard is not None:
                taken = program.get(guard, "pred")
                if taken.any() != taken.all():
                    raise Unsupported(f"threads that part at {opcode} {operands}")
                if not taken[0]:
                    continue
            if opcode[0] == "bra":
                counter = labels[operands[0]]
            else:
                with np.errstate(all="ignore"):
                    program.execute(opcode, operands)


class _Program:
    def __init__(self, number, shared, parameters):
        self.buffers = [np.full(shared, 0xA5, np.uint8), *parameters]  # shared memory comes first
        self.registers = {"%tid.x": _THREAD, "%ctaid.x": np.full(THREADS, number)}
        self.accesses = []  # since the last barrier

    def get(self, operand, kind):
        dtype = _dtype(kind)
        if operand[0] == "!":
            return ~self.get(operand[1:], kind)
        if operand[0] == "%":
            bits = self.registers.get(operand)
            if bits is None:  # the compiler may copy an undefined value that it never uses
                bits = np.full(THREADS, 0x5A5A5A5A5A5A5A5A)
        elif operand.startswith("__dynamic_shmem"):
            bits = np.zeros(THREADS, np.int64)
        else:
            bits = np.full(THREADS, int(operand.replace("0f", "0x"), 0) % 2**64, np.uint64)
        return bits.astype(np.uint32).view(dtype) if kind == "f32" else bits.astype(dtype)

    def set(self, register, value):
        self.registers[register] = value.view(np.uint32) if value.dtype == np.float32 else value

    def execute(self, opcode, operands):
        (name, *options), kind = opcode, opcode[-1]
        if name == "bar":
            self.accesses = []
        elif name == "fence":
            pass  # it orders no two threads
        elif name == "elect":
            lane, is_elected = operands[0].split("|")
            self.set(lane, np.zeros_like(_THREAD))
            self.set(is_elected, _THREAD % 32 == 0)
        elif name == "ld" and options[0].startswith("param"):
            number = int(operands[1].rstrip("]").rsplit("_")[-1]) + 1
            self.set(operands[0], np.full(THREADS, number << _SPACE))
        elif name == "ld":
            self.transfer(False, kind, operands[1], operands[0], *operands[2:])
        elif name == "st":
            self.transfer(True, kind, *operands)
        elif name in ("ldmatrix", "stmatrix") and "x4" in options:
            self.transfer_matrices(name == "stmatrix", "trans" in options, operands)
        elif name == "mma" and "m16n8k16" in options:
            self.multiply(options[-2], *map(_listed, operands))
        elif name == "mov" and "{" in operands[0]:
            whole, parts = self.get(operands[1], kind), _listed(operands[0])
            for i, part in enumerate(parts):
                self.set(part, whole >> (i * int(kind[1:]) // len(parts)))
        else:
            self.set(operands[0], self.compute(name, options, operands[1:]))

    def compute(self, name, options, operands):
        kind = options[-1]
        if name == "selp":
            either = (self.get(operand, kind) for operand in operands[:2])
            return np.where(self.get(operands[2], "pred"), *either)
        if name == "setp" and options[0] in _COMPARISONS:
            holds = _COMPARISONS[options[0]](*(self.get(each, kind) for each in operands[:2]))
            if len(operands) == 2:
                return holds
            return _ARITHMETIC[options[1]](holds, self.get(operands[2], "pred"))
        if name == "shfl" and options[1] == "idx":
            return self.get(operands[0], kind)[_THREAD // 32 * 32 + int(operands[1])]
        if name == "shfl" and options[1] == "bfly":
            return self.get(operands[0], kind)[_THREAD ^ int(operands[1])]
        if name == "mov" and len(parts := _listed(operands[0])) > 1:
            pieces = [self.get(part, f"b{int(kind[1:]) // len(parts)}") for part in parts]
            return np.stack(pieces, 1).view(_dtype(kind))[:, 0]
        if name == "cvt" and options[:2] == ["rn", "f32"]:
            return self.get(operands[0], kind).astype(np.float32)
        if name == "fma" and kind == "f32":
            a, b, c = (self.get(operand, kind).astype(float) for operand in operands)
            exact = a * b + c
            nearest = exact.astype(np.float32)
            too_high = (nearest > exact) & (options[0] == "rm")  # "rm" rounds down
            return np.where(too_high, np.nextafter(nearest, np.float32(-np.inf)), nearest)
        if name == "cvt" and options == ["sat", "f32", "f32"]:
            return np.nan_to_num(self.get(operands[0], kind).clip(0, 1))
        if name == "div" and kind == "f32":
            return self.get(operands[0], kind) / self.get(operands[1], kind)
        if name == "cvt" and options[0] == "rn" and options[1].endswith("x2"):
            high, low = (self.get(each, kind).astype(_HALVES[options[1][:-2]]) for each in operands)
            return np.stack([low, high], 1).view(np.uint32)[:, 0]
        if name == "cvt" and options == ["f32", "bf16"]:
            return self.get(operands[0], "u16").astype(np.uint32) << 16
        if name == "cvt" and len(options) == 2 and "f32" not in options:
            return self.get(operands[0], kind).astype(_dtype(options[0]))
        if name not in _ARITHMETIC:
            raise Unsupported(f"{name} {options} {operands}")
        if options[0] not in ("wide", "hi"):
            return _ARITHMETIC[name](*(self.get(operand, kind) for operand in operands))
        bits = int(kind[1:])
        wide = f"{kind[0]}{2 * bits}"
        factors = (self.get(operand, kind).astype(_dtype(wide)) for operand in operands[:2])
        result = _ARITHMETIC[name](*factors, *(self.get(each, wide) for each in operands[2:]))
        return result >> bits if options[0] == "hi" else result

    def transfer(self, is_store, kind, place, registers, used_bytes=None):
        base, _, offset = place.strip("[]").partition("+")
        address = self.get(base, "s64") + int(offset or 0)
        registers, dtype = _listed(registers), _dtype(kind)
        size, number = len(registers) * dtype.itemsize, int(address[0]) >> _SPACE
        assert 0 <= number < len(self.buffers), f"{place} is out of bounds"
        buffer, start = self.buffers[number], address - (number << _SPACE)
        used = size if used_bytes is None else int(used_bytes, 0).bit_length()
        assert start.min() >= 0 and start.max() + used <= len(buffer), f"{place} is out of bounds"
        assert not (start % size).any(), f"{place} is misaligned"
        self.check_order(id(buffer), start, size, is_store)
        cells = start[:, None] + np.arange(size).clip(max=used - 1)
        if is_store:
            values = np.stack([self.get(each, kind) for each in registers], 1).view(np.uint8)
            buffer[cells] = values
            assert (buffer[cells] == values).all(), f"threads race to store at {place}"
        else:
            for register, column in zip(registers, buffer[cells].view(dtype).T, strict=True):
                self.set(register, column.copy())

    def matrix(self, register):
        """uint16 [4, 8, 8]: a register holds a matrix for each warp, two entries to a thread."""
        return self.get(register, "b32").view(np.uint16).reshape(-1, 8, 8)

    def transfer_matrices(self, is_store, transposed, operands):
        """Each thread gives the address of one row, and each 8 threads those of one matrix."""
        place, registers = operands if is_store else operands[::-1]
        words, axes = [f"%row{i}" for i in range(4)], (0, 1, 3, 2) if transposed else (0, 1, 2, 3)
        if is_store:
            matrices = np.stack([self.matrix(each) for each in _listed(registers)], 1)
            rows = matrices.transpose(axes).copy().view(np.uint32).reshape(THREADS, 4)
            self.registers.update(zip(words, rows.T, strict=True))
        self.transfer(is_store, "b32", place, ",".join(words))
        if not is_store:
            rows = np.stack([self.get(word, "b32") for word in words], 1)
            matrices = rows.view(np.uint16).reshape(-1, 4, 8, 8).transpose(axes)
            for i, register in enumerate(_listed(registers)):
                self.set(register, matrices[:, i].copy().view(np.uint32).ravel())

    def multiply(self, kind, results, left, right, addends):
        """Each warp multiplies 16 x 16 entries by 16 x 8, which it holds transposed."""
        a, b = (
            [self.matrix(each).view(_HALVES[kind]).astype(np.float32) for each in registers]
            for registers in (left, right)
        )
        for half in range(2):
            product = (a[half] @ b[0].mT + a[half + 2] @ b[1].mT).reshape(THREADS, 2)
            for i, column in enumerate(product.T, 2 * half):
                self.set(results[i], self.get(addends[i], "f32") + column)

    def check_order(self, buffer, start, size, is_store):
        """Between barriers, no thread may touch what another writes."""
        for other, other_start, other_size, other_is_store in self.accesses:
            if other == buffer and (is_store or other_is_store):
                gap = start[:, None] - other_start[None]
                meet = (gap < other_size) & (-gap < size) & ~np.eye(THREADS, dtype=bool)
                assert not meet.any(), "threads race: an access and a store have no barrier between"
        self.accesses.append((buffer, start, size, is_store))
