"""Reads launches, transfers and copies from the text of a module that XLA compiled for a GPU."""

import math
import re
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*)")
_CALLED = re.compile(r"\b(?:calls|to_apply|condition|body|\w+_computations?)=(\{[^}]*\}|%[^\s,]+)")
_PASSING = {"tuple", "get-tuple-element", "bitcast", "add-dependency", "opt-barrier"}
_FREE = _PASSING | {"parameter", "constant", "after-all", "async-done", "copy-done"}
_CONTROL = {"while", "conditional", "call"}
_HOST = {"send", "recv", "infeed", "outfeed"}
OTHERS = {"target", "drafter"}  # the named scopes whose launches are not the round's


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    operands: list[str]
    calls: list[str]
    scopes: list[str]  # JAX's name stack; empty for what XLA made up
    text: str

    @property
    def target(self):
        return _first(r'custom_call_target="([^"]*)"', self.text)

    @property
    def trip_count(self):
        """Of a loop, as digits; empty if XLA does not know it."""
        return _first(r'known_trip_count":\{"n":"(\d+)', self.text)

    @property
    def label(self):
        """A Pallas kernel's name, or else XLA's name for the instruction."""
        return self.scopes[-2] if "mosaic_gpu" in self.target else self.name


class Module:
    def __init__(self, text):
        self.text, self.computations = text, {}
        for entry, name, body in re.findall(r"^(ENTRY )?%(\S+) \(.*\{\n((?: .*\n)*)\}", text, re.M):
            self.computations[name] = [_parsed(line) for line in body.splitlines()]
            if entry:
                self.entry = name
        self.instructions = [each for body in self.computations.values() for each in body]

    def kernel_names(self):
        return {each.label for each in self.instructions if "mosaic_gpu" in each.target}

    def host_transfers(self):
        """Whatever moves an array to or from the host's memory, which is space 5."""
        return [i.name for i in self.instructions if i.opcode in _HOST or "S(5)" in i.shape]

    def waits(self, opcode, *, unless_in=None):
        """The scopes of each `conditional`, or `while` of unknown length: the host reads its test.

        Args:
            unless_in: leaves out what lies in the branches of a conditional that has this scope.
        """

        def of_computation(name):
            for each in self.computations[name]:
                if each.opcode == opcode and not each.trip_count:
                    yield "/".join(each.scopes)
                is_rare = each.opcode == "conditional" and unless_in in each.scopes
                for called in each.calls if each.opcode in _CONTROL and not is_rare else ():
                    yield from of_computation(called)

        return list(of_computation(self.entry))

    def launched(self):
        """Every launch, in whatever loop or branch."""
        return [each for each in self._reachable(self.entry) if _is_launch(each)]

    def sorts_of(self, size):
        """The sorts of rows of `size` entries. XLA may have joined the rows into one."""
        sorts = [
            each for each in self.instructions if each.opcode == "sort" or "Sort" in each.target
        ]
        shapes = {each.name: _first(r"\[([\d,]+)\]", each.shape).split(",") for each in sorts}
        return [name for name, shape in shapes.items() if math.prod(map(int, shape)) % size == 0]

    def copies(self, array):
        """Launches that fill a new buffer of `array`'s size, in any layout or type."""

        def is_as_large(shape):
            sizes = re.findall(r"\w\[([\d,]+)\]", shape)
            return any(math.prod(map(int, dims.split(","))) == array.size for dims in sizes)

        def is_in_place(each):
            inside = [i for name in each.calls for i in self.computations[name]] or [each]
            large = {i.opcode for i in inside if is_as_large(i.shape)} - _FREE
            return "output_to_operand_aliasing" in each.text or (
                bool(large) and large <= {"scatter", "dynamic-update-slice"}
            )

        return [i.name for i in self.launched() if is_as_large(i.shape) and not is_in_place(i)]

    def launches(self, *, everyones=False, turns=1):
        """The labels of the round's launches, on the path that has the most.

        Every kernel, library call and copy is a launch. It is the target's or the drafter's if it
        does some work in their scope, or if XLA made it up and only they read it. A loop counts for
        each turn: `turns` of them, unless XLA knows how many.
        """

        def of_computation(name):
            body, found = self.computations[name], []
            for each in body:
                if not everyones and self._is_others(each, body):
                    continue
                parts = [of_computation(c) for c in each.calls if each.opcode in _CONTROL]
                if each.opcode == "while":
                    count = int(each.trip_count or turns)
                    found += parts[0] + (parts[1] + parts[0]) * count
                elif parts:
                    found += max(parts, key=len)
                elif _is_launch(each):
                    found.append(each.label)
            return found

        return of_computation(self.entry)

    def _is_others(self, instruction, body):
        fused = instruction.calls if instruction.opcode not in _CONTROL else []
        inside = [instruction, *(each for name in fused for each in self.computations[name])]
        scopes = {scope for each in inside if each.opcode not in _FREE for scope in each.scopes}
        if scopes:
            return bool(scopes & OTHERS)
        readers = [each for each in body if instruction.name in each.operands]
        return bool(readers) and all(self._is_others(each, body) for each in readers)

    def _reachable(self, name):
        for each in self.computations[name]:
            yield each
            for called in each.calls if each.opcode in _CONTROL else ():
                yield from self._reachable(called)


def _is_launch(instruction):
    return instruction.opcode not in _FREE | _CONTROL and instruction.target != "AllocateBuffer"


def _first(pattern, text):
    found = re.search(pattern, text)
    return found[1] if found else ""


def _parsed(line):
    name, shape, opcode, rest = _INSTRUCTION.match(line).groups()
    operands = re.findall(r"%([^\s,]+)", rest.partition(")")[0])
    calls = re.findall(r"%([^\s,}]+)", " ".join(_CALLED.findall(rest)))
    scopes = _first(r'op_name="([^"]*)"', rest)
    return Instruction(
        name, shape, opcode, operands, calls, scopes.split("/") if scopes else [], rest
    )
