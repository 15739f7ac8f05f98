"""`--memory FILE`: keeps what the drafter has learned from one run to the next."""

import argparse
import os
from typing import Any

from specjax.text._tokenizer import Tokenizer


def load(arguments: argparse.Namespace, tokenizer: Tokenizer) -> Any:
    """None without the flag, or if the file does not exist yet. It raises what `save` would."""
    if (path := arguments.memory) is None:
        return None
    if arguments.drafter != "recycle":
        raise ValueError(f"--memory is for --drafter recycle; {arguments.drafter} learns nothing")
    folder = path.expanduser().resolve().parent
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ValueError(f"--memory: cannot write to the folder {folder}")
    if not path.expanduser().exists():
        return None
    from specjax import drafters

    return drafters.load_memory(path, tokenizer)


def save(arguments: argparse.Namespace, memory: Any, tokenizer: Tokenizer) -> None:
    if arguments.memory is not None and memory is not None:
        from specjax import drafters

        drafters.save_memory(arguments.memory, memory, tokenizer)
