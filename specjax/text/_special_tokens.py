"""What tokenizer_config.json says about special tokens, which tokenizer.json may not repeat."""

from collections.abc import Collection, Mapping
from typing import Any

import tokenizers

from specjax._checkpoint.files import Checkpoint

_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
# The order in which transformers gives ids to new tokens.
_STANDARD = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


def read_tokenizer_config(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.json("tokenizer_config.json") or {}
    if "added_tokens_decoder" in config:
        return config
    # Old checkpoints name their special tokens in a file of their own.
    return config | (checkpoint.json("special_tokens_map.json") or {})


def named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """The spellings of `bos_token`, `eos_token` and the like, by those names."""
    extra = config.get("extra_special_tokens")
    entries = {**dict.fromkeys(_STANDARD), **config, **(extra if isinstance(extra, dict) else {})}
    tokens = {name: _content(value) for name, value in entries.items() if name.endswith("_token")}
    return {name: token for name, token in tokens.items() if token is not None}


def tokens_to_add(config: Mapping[str, Any], added: Collection[Any]) -> list[tokenizers.AddedToken]:
    """What transformers adds to a tokenizer.json with these added tokens, in order of id."""
    special = {token.content: token.special for token in added}
    missing = {}
    listed = config.get("added_tokens_decoder")
    if isinstance(listed, dict):
        for _, entry in sorted(listed.items(), key=lambda item: (len(item[0]), item[0])):
            text = _content(entry) if isinstance(entry, dict) else None
            if text and special.get(text) != bool(entry.get("special")):
                flags = {flag: bool(entry[flag]) for flag in _FLAGS if flag in entry}
                missing[text] = tokenizers.AddedToken(text, **flags)
    texts: list[str | None] = [*named_tokens(config).values()]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        texts += map(_content, config[key]) if isinstance(config.get(key), list) else ()
    for text in texts:
        if text and text not in special and text not in missing:
            missing[text] = tokenizers.AddedToken(text, special=True, normalized=False)
    return list(missing.values())


def _content(saved: Any) -> str | None:
    content = saved.get("content") if isinstance(saved, dict) else saved
    return content if isinstance(content, str) else None
