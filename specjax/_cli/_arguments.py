"""The command's flags."""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from specjax._cli import _terminal

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_ROWS = 8
DEFAULT_CONTEXT = 8192  # at most, for `chat` and `serve`, which allocate it at the start
DRAFTERS = "recycle", "lookup", "mtp", "none"
NEUTRAL_SAMPLING: dict[str, Any] = {
    "temperature": 0.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
# Told from a typed 0 by identity, since only that overrides --recommended-sampling.
UNSET_TEMPERATURE = 0.0
_MAX_NODES = 1024
_MAX_ROWS = 4096
_MAX_INT32 = 2**31 - 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _terminal.note(f"specjax: error: {message} (see {self.prog} --help)")
        self.exit(2)


def parser() -> argparse.ArgumentParser:
    root = _Parser(prog="specjax", description="Speculative decoding for JAX.", allow_abbrev=False)
    commands = root.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        # An abbreviation that works today would break when a flag is added.
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.add_argument(
            "--model",
            default=DEFAULT_MODEL,
            help="hub id, folder, GGUF file, or ORG/REPO:Q4_K_M on the hub (default: %(default)s)",
        )
        sub.add_argument("--revision", help="the model's branch, tag or commit on the hub")
        sub.add_argument(
            "--dtype",
            choices=("bfloat16", "float16", "float32"),
            help="of the model's weights (default: bfloat16 if the checkpoint is, else float32)",
        )
        sub.add_argument(
            "--quantize",
            choices=("q8_0", "q4_0"),
            type=str.lower,
            help="round the model's weights to 8 or 4 bits as it loads",
        )
        return sub

    generate = command("generate", "Answer a prompt, or a file of them.")
    source = generate.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "prompt", metavar="PROMPT", nargs="?", help="the text, or - for standard input"
    )
    source.add_argument(
        "--prompts", metavar="FILE", type=Path, help='JSON lines, each with a "prompt"'
    )
    source.add_argument(
        "--messages", metavar="FILE", type=Path, help="a conversation, as a JSON list of messages"
    )
    generate.add_argument(
        "--output", metavar="FILE", type=Path, help="where their answers go; run again to resume"
    )
    generate.add_argument(
        "--rows",
        metavar="N",
        type=_integer(1, _MAX_ROWS),
        help=f"prompts at once (default: {DEFAULT_ROWS})",
    )
    generate.add_argument(
        "--pages",
        metavar="N",
        type=_integer(1, _MAX_INT32),
        help="share a cache of N pages of 16 tokens (default: room for the longest in every row)",
    )
    _add_decoding(generate, default_budget=256, least_budget=0)
    _add_memory(generate)
    _add_sampling(generate, default_seed="a new one, which is printed; 0 with --prompts")
    generate.add_argument(
        "--stop",
        metavar="TEXT",
        action="append",
        default=[],
        help="end the answer before this text; may be repeated",
    )
    constraint = generate.add_mutually_exclusive_group()
    constraint.add_argument("--regex", metavar="PATTERN", help="make the whole answer match this")
    constraint.add_argument(
        "--json-schema", metavar="FILE", type=Path, help="make the answer JSON that fits this"
    )
    constraint.add_argument(
        "--grammar",
        metavar="FILE",
        type=Path,
        help="make the answer follow this GBNF or Lark grammar",
    )
    _add_chat(generate)
    generate.add_argument(
        "--keep-special-tokens", action="store_true", help="show special tokens other than the EOS"
    )
    generate.add_argument("--raw", action="store_true", help="do not apply the chat template")
    generate.add_argument(
        "--compare", action="store_true", help="also decode plainly; compare speed and output"
    )

    _add_conversation(command("chat", "Hold a conversation in the terminal."))
    _add_server(command("serve", "Serve the model to OpenAI's clients."))

    bench = command("bench", "Time speculative against plain decoding on a file of prompts.")
    bench.add_argument(
        "file", metavar="FILE", type=Path, help='JSON lines, each with "prompt" or "turns"'
    )
    _add_decoding(bench, default_budget=128, least_budget=2)
    _add_sampling(bench, default_seed="0")
    bench.add_argument(
        "--nodes",
        metavar="N",
        type=_integer(2, _MAX_NODES),
        help="the largest tree, root included (default: the drafter's own)",
    )
    bench.add_argument(
        "--fresh", action="store_true", help="empty the drafter's tables before each prompt"
    )
    bench.add_argument("--fixed", action="store_true", help="run the whole tree in every round")
    bench.add_argument("--json", action="store_true", help="print JSON instead of a table")

    command("tune", "Measure what a pass costs on this machine, for the other commands to use.")
    summary = "Show the versions, the devices, and the default implementation."
    commands.add_parser("doctor", help=summary, description=summary, allow_abbrev=False)
    return root


def _add_conversation(sub: argparse.ArgumentParser) -> None:
    _add_drafter(sub)
    _add_memory(sub)
    _add_context(sub)
    sub.add_argument(
        "--max-new-tokens",
        metavar="N",
        type=_integer(1, _MAX_INT32),
        help="the longest answer (default: what the context holds)",
    )
    _add_template(sub)
    _add_sampling(sub, default_seed="a new one, which is printed", recommended=True)
    sub.add_argument("--show-drafts", action="store_true", help="colour the accepted drafts")


def _add_server(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--host", default="127.0.0.1", help="where to listen (default: %(default)s)")
    sub.add_argument(
        "--port",
        metavar="N",
        type=_integer(0, 65535),
        default=8000,
        help="0 takes any free one (default: %(default)s)",
    )
    sub.add_argument(
        "--api-key", metavar="KEY", help="what clients must send (default: $SPECJAX_API_KEY)"
    )
    sub.add_argument(
        "--served-model-name", metavar="NAME", help="what clients call it (default: --model)"
    )
    _add_drafter(sub)
    _add_context(sub)
    sub.add_argument(
        "--rows",
        metavar="N",
        type=_integer(1, _MAX_ROWS),
        default=DEFAULT_ROWS,
        help="requests that run at once (default: %(default)s)",
    )
    sub.add_argument(
        "--poll-every",
        metavar="N",
        type=_integer(1, _MAX_INT32),
        default=8,
        help="the most rounds between a stream's events; 1 is smoothest (default: %(default)s)",
    )
    sub.add_argument(
        "--pages",
        metavar="N",
        type=_integer(1, _MAX_INT32),
        help="the KV cache, in pages of 16 tokens (default: room for two whole contexts)",
    )
    sub.add_argument(
        "--max-requests",
        metavar="N",
        type=_integer(1, _MAX_INT32),
        default=256,
        help="the most that run or wait; further ones get a 503 (default: %(default)s)",
    )


def _add_context(sub: argparse.ArgumentParser) -> None:
    sub.add_argument(
        "--max-context",
        metavar="N",
        type=_integer(2, _MAX_INT32),
        help=f"tokens in all, answer included (default: the model's, up to {DEFAULT_CONTEXT})",
    )


def _add_memory(sub: argparse.ArgumentParser) -> None:
    sub.add_argument(
        "--memory",
        metavar="FILE",
        type=Path,
        help="keep what the drafter learns, traces of your text included, for the next run",
    )


def _add_drafter(sub: argparse.ArgumentParser) -> None:
    sub.add_argument(
        "--drafter",
        default="recycle",
        help=f"{', '.join(DRAFTERS)}, or a draft head or draft model, named like --model "
        "(default: %(default)s)",
    )


def _add_decoding(sub: argparse.ArgumentParser, default_budget: int, least_budget: int) -> None:
    _add_drafter(sub)
    sub.add_argument(
        "--max-new-tokens",
        metavar="N",
        type=_integer(least_budget, _MAX_INT32),
        default=default_budget,
        help="the longest answer (default: %(default)s)",
    )


def _add_template(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--system", metavar="TEXT", help="the system message of a chat that has none")
    sub.add_argument(
        "--chat-template-kwargs",
        metavar="JSON",
        type=_json_object,
        help="""variables for the chat template, such as '{"enable_thinking": false}'""",
    )


def _add_chat(sub: argparse.ArgumentParser) -> None:
    _add_template(sub)
    sub.add_argument(
        "--tools",
        metavar="FILE",
        type=Path,
        help="a JSON list of functions that the model may call",
    )
    sub.add_argument(
        "--continue-final-message",
        action="store_true",
        help="go on with the last message instead of answering it",
    )


def _add_sampling(
    sub: argparse.ArgumentParser, default_seed: str, recommended: bool = False
) -> None:
    """If `recommended`, the defaults are always the checkpoint's."""
    default = "the checkpoint's; 0 is greedy" if recommended else "0, which is greedy"
    sub.add_argument(
        "--temperature",
        metavar="T",
        type=LINE_OPTIONS["temperature"],
        default=UNSET_TEMPERATURE,
        help=f"sample at this temperature (default: {default})",
    )
    sub.add_argument(
        "--top-k", metavar="K", type=LINE_OPTIONS["top_k"], help="sample from the K likeliest"
    )
    sub.add_argument(
        "--top-p",
        metavar="P",
        type=LINE_OPTIONS["top_p"],
        help="sample from the fewest likeliest whose probability reaches P",
    )
    for name, metavar, meaning in (
        ("min_p", "P", "sample from the tokens that are at least P times as likely as the best"),
        ("repetition_penalty", "X", "above 1, discourage the tokens of the prompt and the answer"),
        ("presence_penalty", "X", "subtract X from the logit of each token in the answer"),
        ("frequency_penalty", "X", "subtract X for each time that a token is in the answer"),
    ):
        flag = f"--{name.replace('_', '-')}"
        sub.add_argument(flag, metavar=metavar, type=LINE_OPTIONS[name], help=meaning)
    if recommended:
        sub.set_defaults(recommended_sampling=True)
    else:
        sub.add_argument(
            "--recommended-sampling",
            action="store_true",
            help="take the defaults of these from the model's generation_config.json",
        )
    sub.add_argument(
        "--seed",
        metavar="N",
        type=LINE_OPTIONS["seed"],
        help=f"the same seed gives the same text (default: {default_seed})",
    )


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"expected a JSON object, got {text:.60}")
    return value


def _number(expected: str, allowed: Callable[[float], bool]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not allowed(float(text)):
            raise argparse.ArgumentTypeError(f"expected {expected}, got {text}")
        return float(text)

    return number


def _integer(least: int, most: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"expected {least} to {most}, got {text}")
        return int(text)

    return integer


# The flags that a line of a prompts file may set for itself.
LINE_OPTIONS: dict[str, Callable[[str], float]] = {
    "max_new_tokens": _integer(0, _MAX_INT32),
    "temperature": _number("a finite number from 0 up", lambda value: 0 <= value < math.inf),
    "top_k": _integer(0, _MAX_INT32),
    "top_p": _number("a number above 0 and at most 1", lambda value: 0 < value <= 1),
    "min_p": _number("a number from 0 to 1", lambda value: 0 <= value <= 1),
    "repetition_penalty": _number("a finite number above 0", lambda value: 0 < value < math.inf),
    "presence_penalty": _number("a finite number", math.isfinite),
    "frequency_penalty": _number("a finite number", math.isfinite),
    "seed": _integer(0, _MAX_INT32),
}
