"""The round's stages as Pallas kernels, two before the target's pass and two after it.

`_screen` and `_emit` define what they do. Whatever XLA computes between two kernels, be it a slice
or a cast, is one more launch. So these kernels read arrays as they find them, and write each result
in the very shape and type in which it is next read.
"""

from specjax._round.kernels.planning import paced, screened
from specjax._round.kernels.settling import settle

__all__ = ["paced", "screened", "settle"]
