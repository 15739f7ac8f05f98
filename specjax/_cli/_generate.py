"""`specjax generate`: streams the answer to a prompt."""

import argparse
import dataclasses
import random
import sys

from specjax._cli import _batch, _constraint, _inputs, _memory, _prompts, _terminal
from specjax._cli._run import Difference, Run, ratio, speed
from specjax.text._answer import Answer, parse_stop_strings
from specjax.text._messages import Message, is_chat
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
    sampling = _inputs.sampling_in_effect(_inputs.read_sampling_options(arguments))
    _inputs.check_sampling(arguments, sampling.get("temperature", 0))
    if arguments.compare and arguments.drafter == "none":
        raise ValueError("--compare needs a drafter to compare with plain decoding")
    _inputs.check_drafter_name(arguments.drafter)
    given, options = _read_prompt(arguments), _inputs.read_chat_options(arguments)
    if _inputs.has_system_message(given) and "system" in options:
        raise ValueError(f"--system has no effect: {arguments.messages} has a system message")
    encode = _inputs.PromptEncoder(arguments.model, arguments.raw, arguments.revision)
    prompt, stops = encode(given, **options), parse_stop_strings(arguments.stop)
    constraint, memory = _constraint.load(arguments), _memory.load(arguments, encode.tokenizer)

    from specjax._cli import _costs, _decoder, _loading
    from specjax.text._generate import find_eos

    target = _loading.load_target(arguments)
    drafter = _loading.load_drafter(
        arguments.drafter, target, arguments.model, revision=arguments.revision
    )
    encode.announce()
    seed = random.randrange(2**31) if arguments.seed is None else arguments.seed
    if "temperature" in sampling and arguments.seed is None:
        _terminal.note(f"Sampling with --seed {seed}")
    eos = find_eos(target, encode.tokenizer, encode.is_chat(given))
    decoder = _decoder.Decoder(
        target,
        drafter,
        arguments.max_new_tokens,
        _costs.load(_costs.setup(arguments.model, target)),
        carry=arguments.memory is not None,
        sampling=_loading.load_sampling(sampling),
        constraint=constraint,
        eos_token_ids=eos,
        memory=memory,
    )

    skip_special_tokens = not arguments.keep_special_tokens
    request = (
        prompt,
        seed,
        lambda: Answer(encode.tokenizer, stops, prompt, eos, skip_special_tokens),
    )
    try:
        answer = decoder.stream(*request, _terminal.write)
    finally:
        _terminal.write("\n")
    _memory.save(arguments, decoder.memory, encode.tokenizer)
    _terminal.note(_format_speed("plain" if drafter is None else "speculative", answer))
    if constraint is not None and answer.status != "EOS":
        what = _constraint.flag(arguments)
        _terminal.note(f"specjax: warning: the output is unfinished, and may not satisfy {what}")

    if arguments.compare:
        _terminal.progress("Decoding again without speculation...")
        without = dataclasses.replace(decoder, drafter=None, memory=None)
        plain = without.stream(*request, lambda piece: None)
        _terminal.note(_format_speed("plain", plain))
        difference = decoder.first_difference(prompt, plain, answer)
        _terminal.note(_compare(plain, answer, difference, encode.tokenizer))


def _read_prompt(arguments: argparse.Namespace) -> str | list[Message]:
    if (path := arguments.messages) is not None:
        if arguments.raw:
            raise ValueError("--messages needs the chat template, which --raw turns off")
        if not is_chat(messages := _prompts.read_json(path)):
            raise ValueError(f'{path} must hold a list of {{"role": ..., "content": ...}} objects')
        return messages
    if arguments.prompt == "-":
        if sys.stdin.isatty():
            _terminal.note("Type the prompt, then Ctrl-D on a line of its own.")
        # The newline that ends a file or an `echo` is not part of the prompt.
        text = _prompts.decode_text(sys.stdin.buffer.read(), "standard input").removesuffix("\n")
    else:
        text = arguments.prompt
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
