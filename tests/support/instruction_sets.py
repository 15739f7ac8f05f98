import contextlib

from specjax._backends import cpu


def runnable_sets(names=("amx", "avx512", "vnni", "avx2", "portable")):
    """Those of `names` that this CPU runs. The default has each set of float kernels once."""
    found = []
    for name in names:
        with contextlib.suppress(ValueError), cpu.forced(name):
            found.append(name)
    return found
