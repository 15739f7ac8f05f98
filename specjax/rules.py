"""Acceptance rules for the `rule` argument of `generate` and `init`.

With none, a request gets plain decoding's very tokens. `Rejection`, `BlockVerification` and
`TargetOnly` keep only their distribution. The two that force give up the model's text altogether.
"""

from specjax._round.forcing import ForcedLength, TeacherForcing
from specjax._round.rules import BlockVerification, Rejection, TargetOnly

__all__ = ["BlockVerification", "ForcedLength", "Rejection", "TargetOnly", "TeacherForcing"]
