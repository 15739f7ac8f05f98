"""Keeps a constraint off a model's thinking, so that it applies to the answer alone."""

import dataclasses
import enum
from typing import Any

import numpy as np

from specjax._util.checks import numpy_for


class Phase(enum.IntEnum):
    """In every phase but THINKING, the answer's first token may come too."""

    ANSWER = 0
    MAY_THINK = 1  # at the start of the assistant's turn
    THINKING = 2
    CLOSED = 3  # just after the closing tag
    ONE_BREAK = 4  # and after one line break of the blank line that usually follows


@dataclasses.dataclass(frozen=True)
class Thinking:
    """A vocabulary's tokens around thinking. A line break is -1 if there is no such token."""

    opening: int
    closing: int
    line_break: int
    blank_line: int
    turn_start: tuple[int, ...]  # the last tokens of a chat's prompt; none without a template

    def moves(self, phase: int) -> dict[int, Phase]:
        """The tokens that lead to another phase and are no part of the answer."""
        moves: dict[int, dict[int, Phase]] = {
            Phase.MAY_THINK: {self.opening: Phase.THINKING},
            Phase.THINKING: {self.closing: Phase.CLOSED},
            Phase.CLOSED: {self.line_break: Phase.ONE_BREAK, self.blank_line: Phase.ANSWER},
            Phase.ONE_BREAK: {self.line_break: Phase.ANSWER},
        }
        return {token: after for token, after in moves.get(phase, {}).items() if token >= 0}

    def phases_after(self, prompts: Any, lengths: Any) -> Any:
        """int32 [B]: where each of the right-padded `prompts` [B, P] leaves off."""
        xp: Any = numpy_for((prompts, lengths))
        position = np.arange(prompts.shape[1], dtype=np.int32)[None]

        def last(token: int) -> Any:
            return xp.where((prompts == token) & (position < lengths[:, None]), position, -1).max(1)

        starts_turn = xp.full(len(prompts), bool(self.turn_start))
        for back, token in enumerate(reversed(self.turn_start), 1):
            starts_turn &= ((prompts == token) & (position == lengths[:, None] - back)).any(1)
        is_open = last(self.opening) > last(self.closing)
        phases = xp.where(is_open, int(Phase.THINKING), int(Phase.ANSWER))
        return xp.where(starts_turn, int(Phase.MAY_THINK), phases).astype(np.int32)

    def split(self, phase: int, output: list[int]) -> tuple[int, list[int]]:
        """The phase after an output that began in `phase`, and the part of it that is answer."""
        at = 0
        while phase != Phase.ANSWER and at < len(output):
            if phase == Phase.THINKING:
                if self.closing not in output:
                    return phase, []
                at = output.index(self.closing)
            if output[at] not in self.moves(phase):
                return Phase.ANSWER, output[at:]
            phase, at = self.moves(phase)[output[at]], at + 1
        return phase, output[at:]
