"""`specjax chat`: a conversation in the terminal."""

import argparse
import random
import signal
import sys
from typing import Any

from specjax._cli import _inputs, _memory, _terminal
from specjax.text import Tokenizer

_HELP = "/clear starts again, and /exit or Ctrl-D leaves. End a line with \\ to go on with it."


def run(arguments: argparse.Namespace) -> None:
    sampling = _inputs.sampling_in_effect(_inputs.read_sampling_options(arguments))
    _inputs.check_sampling(arguments, sampling.get("temperature", 0))
    _inputs.check_drafter_name(arguments.drafter)
    if arguments.show_drafts and not sys.stdout.isatty():
        raise ValueError("--show-drafts colours the text, so it needs a terminal")
    tokenizer = Tokenizer(arguments.model, revision=arguments.revision)
    if tokenizer.chat_template is None:
        raise ValueError(f"{arguments.model} has no chat template; specjax generate can run it")
    memory = _memory.load(arguments, tokenizer)

    from specjax._cli._conversation import Conversation

    seed = random.randrange(2**31) if arguments.seed is None else arguments.seed
    conversation = Conversation(arguments, tokenizer, sampling, seed, memory)
    if "temperature" in sampling:
        settings = ", ".join(f"{name} {value:g}" for name, value in sampling.items())
        _terminal.note(f"Sampling with {settings} and --seed {seed}")
    _terminal.progress(_HELP)
    _enable_line_editing()
    # Until here Ctrl-C ended the process, since compiling cannot be interrupted.
    before: Any = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        while _take_turn(conversation):
            pass
    finally:
        signal.signal(signal.SIGINT, before)
    _memory.save(arguments, conversation.memory, tokenizer)


def _take_turn(conversation: Any) -> bool:
    """False once the user has left."""
    try:
        message = _read_message()
        if message.strip() == "/clear":
            conversation.clear()
        elif message.strip() == "/exit":
            return False
        elif message.strip():
            conversation.answer(message)
    except EOFError:
        _terminal.progress("")
        return False
    except KeyboardInterrupt:  # at the prompt, where it drops the line as a shell does
        _terminal.progress("")
    except ValueError as error:  # such as bytes that are not UTF-8, or a template's refusal
        _terminal.note(f"specjax: error: {error}")
    return True


def _read_message() -> str:
    first, more = ("> ", ". ") if sys.stdin.isatty() else ("", "")
    text = input(first)
    while text.endswith("\\"):
        text = f"{text[:-1]}\n{input(more)}"
    return text


def _enable_line_editing() -> None:
    if not sys.stdin.isatty():
        return
    try:
        import readline  # `input` uses it once it is imported.
    except ImportError:  # Python can be built without it.
        return
    # Python turns this off. With it, pasted lines make one message.
    readline.parse_and_bind("set enable-bracketed-paste on")
