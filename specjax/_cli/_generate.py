"""`specjax generate`: streams the answer to a prompt."""

import argparse
import dataclasses
import random
import sys

from specjax._cli import _batch, _constraint, _inputs, _prompts, _terminal
from specjax._cli._run import Difference, Run, ratio, speed
from specjax.text._answer import parse_stop_strings
from specjax.text._tokenizer import Tokenizer

_ENDINGS = {
    "STOP": "; stopped at --stop",
    "LENGTH": "; stopped at --max-new-tokens",
    "CACHE_FULL": "; the context is full",
}


def run(arguments: argparse.Namespace) -> None:
    if arguments.prompts is not None:
        _batch.run(arguments)
        return
    for flag in ("output", "rows", "pages"):
        if getattr(arguments, flag) is not None:
            raise ValueError(f"--{flag} goes with --prompts FILE, not with a single prompt")
    _inputs.check_sampling(arguments)
    if arguments.compare and arguments.drafter == "none":
        raise ValueError("--compare needs a drafter to compare with plain decoding")
    _inputs.check_drafter_name(arguments.drafter)
    text = _read_prompt(arguments.prompt)
    encode = _inputs.PromptEncoder(arguments.model, arguments.raw)
    prompt, stops = encode(text), parse_stop_strings(arguments.stop, encode.tokenizer)
    constraint = _constraint.load(arguments)
    seed = random.randrange(2**31) if arguments.seed is None else arguments.seed
    if arguments.temperature and arguments.seed is None:
        _terminal.note(f"Sampling with --seed {seed}")

    from specjax._cli import _costs, _decoder, _loading

    target = _loading.load_model(arguments.model, arguments.quantize)
    drafter = _loading.load_drafter(arguments.drafter, target, arguments.model)
    cost = _costs.load(_costs.setup(arguments.model, target), target)
    decoder = _decoder.Decoder(
        target,
        drafter,
        arguments.max_new_tokens,
        cost,
        carry=False,
        sampling=_loading.load_sampling(arguments),
        constraint=constraint,
    )

    request = prompt, seed, encode.tokenizer, stops
    try:
        answer = decoder.stream(*request, _terminal.write)
    finally:
        _terminal.write("\n")
    _terminal.note(_format_speed("plain" if drafter is None else "speculative", answer))
    if constraint is not None and answer.status != "EOS":
        what = "--regex" if arguments.json_schema is None else "--json-schema"
        _terminal.note(f"specjax: warning: the output is unfinished, and may not satisfy {what}")

    if arguments.compare:
        _terminal.progress("Decoding again without speculation...")
        plain = dataclasses.replace(decoder, drafter=None).stream(*request, lambda piece: None)
        _terminal.note(_format_speed("plain", plain))
        difference = decoder.first_difference(prompt, plain, answer)
        _terminal.note(_compare(plain, answer, difference, encode.tokenizer))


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


def _format_speed(label: str, run: Run) -> str:
    rate, _, per_round, _ = speed([run])
    line = f"{label}: {len(run.tokens)} token{'' if len(run.tokens) == 1 else 's'}"
    if rate:
        line += f", {rate:.1f} tokens/s, {per_round:.2f} a round"
    return line + _ENDINGS.get(run.status, "")


def _compare(plain: Run, answer: Run, difference: Difference | None, tokenizer: Tokenizer) -> str:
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
        f" speculative {got}{difference.gap_note}"
    )
