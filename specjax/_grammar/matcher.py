"""A constraint that no automaton holds, and the masks that llguidance makes of it on the host."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from specjax._grammar.thinking import Phase, Thinking


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Grammar:
    """A constraint that is matched on the host, for the `constraint` argument of `generate`.

    Each round then waits for the host, so it serves no call under `jit`. It can be reused in any
    number of calls. Get one from `grammar`, or from `json_schema` or `regex` where no `Automaton`
    will do.
    """

    parser: Any  # an `llguidance.LLMatcher` that has read nothing
    tokens: int  # in its vocabulary. The next id is its own EOS, which no model has.
    last_text_token: int
    why: str  # it is no automaton
    thinking: Thinking | None
    compile_again: Callable[[], "Grammar"]

    def __reduce__(self) -> tuple[Callable[[], "Grammar"], tuple[()]]:
        return self.compile_again, ()  # The parser cannot be pickled.

    def __repr__(self) -> str:
        return f"Grammar(matched on the host: {self.why})"


class Matcher:
    """One request's masks: int32 [ceil(V / 32)], laid out as `specjax.verify` takes them.

    A mask depends on nothing but the output that it is asked for. The parser only saves work, by
    going back no further than where that output differs from the last.
    """

    def __init__(
        self, grammar: Grammar, prompt: np.ndarray, eos: np.ndarray, vocab_size: int
    ) -> None:
        if not (eos >= 0).any():
            raise ValueError("a constraint needs eos_token_ids to end the output with, got none")
        check_vocabulary(grammar.last_text_token, vocab_size)
        self._grammar, self._phase = grammar, int(Phase.ANSWER)
        if grammar.thinking is not None:
            self._phase = int(
                grammar.thinking.phases_after(prompt[None], np.array([len(prompt)]))[0]
            )
        ids = np.arange(-(-vocab_size // 32) * 32)
        is_eos = np.isin(ids, eos)
        self._eos, self._text = (
            _pack(is_eos),
            _pack(~is_eos & (ids < min(grammar.tokens, vocab_size))),
        )
        self._parser: Any = None
        self._read: list[int] = []
        self.first_mask = self.mask([])

    def mask(self, output: list[int]) -> np.ndarray:
        """The tokens that may follow `output`."""
        thinking = self._grammar.thinking
        phase, answer = thinking.split(self._phase, output) if thinking else (self._phase, output)
        if phase == Phase.THINKING:
            return self._text
        mask = self._answer_mask(answer)
        for token in thinking.moves(phase) if thinking else ():
            mask.view(np.uint8)[token // 8] |= 1 << token % 8
        return mask

    def fill_tree(
        self, output: list[int], tokens: list[int], parents: list[int], masks: np.ndarray
    ) -> list[int]:
        """Fills `masks` [N, W] for a tree whose root ends `output`. Gives the nodes it allows."""
        children: list[list[int]] = [[] for _ in tokens]
        for node, parent in enumerate(parents):
            if 0 <= parent < node:
                children[parent].append(node)
        allowed, pending = [], [(0, output)]
        while pending:
            node, text = pending.pop()
            allowed.append(node)
            masks[node] = 0 if node and _has(self._eos, tokens[node]) else self.mask(text)
            pending += [
                (c, [*text, tokens[c]]) for c in children[node] if _has(masks[node], tokens[c])
            ]
        return allowed

    def _answer_mask(self, answer: list[int]) -> np.ndarray:
        # The parser is put back only at the end, so an error or an interrupt leaves none half done.
        parser, self._parser = self._parser, None
        if parser is None:
            parser, self._read = self._grammar.parser.deep_copy(), []
        shared = min(len(answer), len(self._read))
        while answer[:shared] != self._read[:shared]:
            shared -= 1
        parser.rollback(len(self._read) - shared)
        parser.consume_tokens(answer[shared:])
        words = np.frombuffer(parser.compute_bitmask(), np.int32)[: len(self._text)]
        mask = np.zeros_like(self._text)
        if parser.is_error():  # It is past one of llguidance's limits, so the request ends here.
            return mask
        mask[: len(words)] = words & self._text[: len(words)]
        mask |= self._eos * parser.is_accepting()
        self._read, self._parser = list(answer), parser
        return mask


def check_vocabulary(token: int, vocab_size: int) -> None:
    """`token` is one that a constraint allows."""
    if token >= vocab_size:
        raise ValueError(
            f"constraint allows token {token}, but the target has only {vocab_size} tokens; "
            "was it compiled for another model?"
        )


def _pack(flags: np.ndarray) -> np.ndarray:
    return np.packbits(flags, bitorder="little").view(np.int32)


def _has(mask: np.ndarray, token: int) -> bool:
    return bool(int(mask[token // 32]) >> token % 32 & 1)
