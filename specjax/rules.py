"""Acceptance rules for the `rule` argument of `generate` and `init`.

With none, a request gets plain decoding's very tokens. `Rejection`, `BlockVerification` and
`TargetOnly` keep only their distribution. The two that force give up the model's text altogether.
"""

from specjax._round._forcing import ForcedLength, TeacherForcing
from specjax._round._rules import BlockVerification, Rejection, TargetOnly

__all__ = ["BlockVerification", "ForcedLength", "Rejection", "TargetOnly", "TeacherForcing"]
