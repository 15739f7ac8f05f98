"""Records what each round of a `specjax.step` loop did, and finds where two runs diverge."""

from specjax.debug._compare import Divergence, compare
from specjax.debug._trace import Trace

__all__ = ["Divergence", "Trace", "compare"]
