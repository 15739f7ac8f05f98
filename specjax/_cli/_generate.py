"""`specjax generate`: streams the answer to a prompt."""

import argparse
import dataclasses
import sys

from specjax._cli import _inputs, _prompts, _terminal
from specjax._cli._run import Difference, Run, ratio, speed
from specjax.text._stream import TextStream
from specjax.text._tokenizer import Tokenizer

_CUT_SHORT = {"LENGTH": "; stopped at --max-new-tokens", "CACHE_FULL": "; the context is full"}


def run(arguments: argparse.Namespace) -> None:
    text = _read_prompt(arguments.prompt)
    if arguments.compare and arguments.drafter == "none":
        raise ValueError("--compare needs a drafter to compare with plain decoding")
    _inputs.check_drafter(arguments.drafter)
    encode = _inputs.PromptEncoder(arguments.model, arguments.raw)
    prompt = encode(text)

    from specjax._cli import _costs, _decoder, _loading

    target = _loading.load_model(arguments.model)
    drafter = _loading.load_drafter(arguments.drafter)
    cost = _costs.load(_costs.setup(arguments.model, target), target)
    decoder = _decoder.Decoder(target, drafter, arguments.max_new_tokens, cost, carry=False)

    stream = TextStream(encode.tokenizer)
    try:
        answer = decoder.stream(prompt, lambda token: _terminal.write(stream.push(token)))
    finally:
        _terminal.write(stream.flush() + "\n")
    _terminal.note(_statistics("plain" if drafter is None else "speculative", answer))

    if arguments.compare:
        _terminal.progress("Decoding again without speculation...")
        plain = dataclasses.replace(decoder, drafter=None).stream(prompt, lambda token: None)
        _terminal.note(_statistics("plain", plain))
        difference = decoder.first_difference(prompt, plain, answer)
        _terminal.note(_verdict(plain, answer, difference, encode.tokenizer))


def _read_prompt(argument: str) -> str:
    if argument == "-":
        if sys.stdin.isatty():
            _terminal.note("Type the prompt, then Ctrl-D on a line of its own.")
        # The newline that ends a file or an `echo` is not part of the prompt.
        text = _prompts.decode_text(sys.stdin.buffer.read(), "standard input").removesuffix("\n")
    else:
        text = argument
    if not text.strip():
        raise ValueError("the prompt is empty")
    return text


def _statistics(label: str, run: Run) -> str:
    rate, _, per_round, _ = speed([run])
    line = f"{label}: {len(run.tokens)} token{'' if len(run.tokens) == 1 else 's'}"
    if rate:
        line += f", {rate:.1f} tokens/s, {per_round:.2f} a round"
    return line + _CUT_SHORT.get(run.status, "")


def _verdict(plain: Run, answer: Run, difference: Difference | None, tokenizer: Tokenizer) -> str:
    gain = ratio(*(speed([run]).decode_tokens_per_second for run in (answer, plain)))
    line = f"{gain:.2f}x the speed of plain decoding; " if gain else ""
    if difference is None:
        return line + "the outputs are identical"
    expected, got = (
        f"{tokenizer.decode([token])!r} (id {token})"
        for token in (difference.plain_token, difference.speculative_token)
    )
    return line + (
        f"the outputs DIFFER from token {difference.offset + 1}: plain chose {expected},"
        f" speculative {got}; logit gap {difference.logit_gap:.3g}"
    )
