"""Records of timed requests, and the speeds that follow from them."""

from collections.abc import Sequence
from typing import NamedTuple


class Run(NamedTuple):
    prompt_length: int
    tokens: list[int]
    rounds: int
    prefill_seconds: float
    decode_seconds: float
    status: str


class Difference(NamedTuple):
    """Where two outputs diverge, and the target's logit gap between their tokens there.

    There is no gap when sampling: the noise, top-k and top-p decide as much as the logits do.
    """

    offset: int
    plain_token: int
    speculative_token: int
    logit_gap: float | None

    @property
    def gap_note(self) -> str:
        return "" if self.logit_gap is None else f"; logit gap {self.logit_gap:.3g}"


class Speed(NamedTuple):
    """Total tokens over total time. A rate is None where nothing was decoded."""

    decode_tokens_per_second: float | None
    prefill_tokens_per_second: float | None
    tokens_per_round: float | None
    seconds: float


def speed(runs: Sequence[Run]) -> Speed:
    # The first token of each request comes out of the prefill.
    decoded = sum(len(run.tokens[1:]) for run in runs)
    decode_seconds = sum(run.decode_seconds for run in runs)
    prefill_seconds = sum(run.prefill_seconds for run in runs)
    return Speed(
        ratio(decoded, decode_seconds),
        ratio(sum(run.prompt_length for run in runs), prefill_seconds),
        ratio(decoded, sum(run.rounds for run in runs)),
        prefill_seconds + decode_seconds,
    )


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None
