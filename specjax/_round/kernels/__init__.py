"""Tree building and acceptance as Pallas kernels. The functions of the same names define them.

Whatever XLA computes between two kernels, be it a slice or a cast, is one more launch. So these
read arrays as they find them, and write each result in the shape and type in which it is next read.
"""

from specjax._round.kernels.accept import accept_and_append
from specjax._round.kernels.tree import build_block

__all__ = ["accept_and_append", "build_block"]
