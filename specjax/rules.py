"""Acceptance rules for the `rule` argument of `generate` and `init`.

With none, a request gets plain decoding's very tokens. The first three keep only their
distribution, and the last two give up the model's text altogether.
"""

from specjax._forcing import ForcedLength, TeacherForcing
from specjax._rules import BlockVerification, Rejection, TargetOnly

__all__ = ["BlockVerification", "ForcedLength", "Rejection", "TargetOnly", "TeacherForcing"]
