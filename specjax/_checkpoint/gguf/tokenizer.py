"""Rebuilds tokenizer.json, tokenizer_config.json and the EOS ids from a GGUF file's metadata."""

from typing import Any, NamedTuple

from gguf import TokenType

from specjax._checkpoint.gguf.metadata import Metadata

_SPACE = "▁"  # SentencePiece's

# The converter keeps only one EOS id, so llama.cpp knows the others by their spelling.
_END_OF_TURN = frozenset(
    {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"}
    | {"<end_of_turn>", "<eos>"}
)
_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


class _Bpe(NamedTuple):
    """What a file leaves to the name of its pre-tokenizer."""

    split: dict[str, Any] | None = None  # runs before the byte-level step
    gpt2_split: bool = False  # whether that step splits by GPT-2's pattern
    nfc: bool = False
    ignore_merges: bool = False  # whether a word that is in the vocabulary is one token
    add_bos: bool = False  # unless the file says


def _split(words: str, digits: str, symbols: str = r"[^\s\p{L}\p{N}]+[\r\n]*") -> dict[str, Any]:
    pattern = rf"{words}|{digits}| ?{symbols}|\s*[\r\n]+|\s+(?!\S)|\s+"
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


_CONTRACTION, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_MARKED_WORDS = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_LLAMA3 = _Bpe(_split(_WORDS, r"\p{N}{1,3}"), ignore_merges=True, add_bos=True)
_SMOLLM = _Bpe({"type": "Digits", "individual_digits": True}, gpt2_split=True)
_QWEN2 = _Bpe(_split(_WORDS, r"\p{N}"), nfc=True)
_TEKKEN = _LLAMA3._replace(split=_split(_CASED_WORDS, r"\p{N}", r"[^\s\p{L}\p{N}]+[\r\n/]*"))
_PRE_TOKENIZERS = {
    "gpt-2": _Bpe(gpt2_split=True),
    **dict.fromkeys(["smollm", "refact"], _SMOLLM),
    "smaug-bpe": _LLAMA3._replace(add_bos=False),  # SmolLM3's
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3"], _LLAMA3),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _QWEN2),
    "qwen35": _Bpe(_split(_MARKED_WORDS, r"\p{N}", r"[^\s\p{L}\p{M}\p{N}]+[\r\n]*"), nfc=True),
    **dict.fromkeys(["tekken", "pixtral"], _TEKKEN),
}


def tokenizer_json(metadata: Metadata) -> dict[str, Any]:
    """`metadata` has the keys under "tokenizer.ggml."."""
    if (kind := metadata.get("model", str)) not in ("gpt2", "llama"):
        raise ValueError(
            f"the tokenizer {kind!r:.60} is not implemented"
            " (specjax has 'gpt2', which is byte-level BPE, and 'llama', which is SentencePiece)"
        )
    tokens, types = _tokens(metadata)
    vocab: dict[str, int] = {}
    for token, (text, token_type) in enumerate(zip(tokens, types, strict=True)):
        if token_type != TokenType.UNUSED:  # padding up to the width of the logits
            vocab.setdefault(text, token)
    if kind == "gpt2":
        layout, add_bos = _byte_level(metadata, vocab)
    else:
        layout, add_bos = _sentence_piece(metadata, vocab, tokens, types), True
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED
    layout["added_tokens"] = [
        {"id": token, "content": text, "special": _is_special(text, types[token]), **flags}
        for text, token in vocab.items()
        if types[token] in added and text
    ]
    return layout | {"version": "1.0", "post_processor": _template(metadata, tokens, add_bos)}


def tokenizer_config(metadata: Metadata) -> dict[str, Any]:
    """`metadata` has the keys under "tokenizer."."""
    tokens = metadata.array("ggml.tokens", str)
    ids = {name: metadata.get(f"ggml.{k}_token_id", int, -1) for name, k in _NAMED_TOKENS.items()}
    config = {f"{name}_token": tokens[i] for name, i in ids.items() if 0 <= i < len(tokens)}
    keys = {"default": "chat_template", "tool_use": "chat_template.tool_use"}
    sources = {name: metadata.get(key, str, None) for name, key in keys.items()}
    templates = [{"name": name, "template": source} for name, source in sources.items() if source]
    return config | {"chat_template": templates or None}


def eos_token_ids(metadata: Metadata) -> list[int]:
    """`metadata` has the keys under "tokenizer."."""
    stated = [metadata.get(f"ggml.{name}_token_id", int, None) for name in ("eos", "eot", "eom")]
    tokens = metadata.array("ggml.tokens", str, [])
    pairs = enumerate(zip(tokens, metadata.array("ggml.token_type", int, []), strict=False))
    spelled = [i for i, (text, kind) in pairs if text in _END_OF_TURN and _is_special(text, kind)]
    return [token for token in stated if token is not None] + spelled


def _tokens(metadata: Metadata) -> tuple[list[str], list[int]]:
    tokens = metadata.array("tokens", str)
    types = metadata.array("token_type", int, None) or [TokenType.NORMAL] * len(tokens)
    if len(types) != len(tokens):
        raise ValueError(f"it has {len(tokens)} tokens, but {len(types)} token types")
    return tokens, types


def _is_special(text: str, token_type: int) -> bool:
    if token_type == TokenType.USER_DEFINED:
        return text in _END_OF_TURN
    return token_type in (TokenType.CONTROL, TokenType.UNKNOWN)


def _byte_level(metadata: Metadata, vocab: dict[str, int]) -> tuple[dict[str, Any], bool]:
    """The layout, and whether a text begins with BOS by default."""
    name = metadata.get("pre", str, "default")
    if (bpe := _PRE_TOKENIZERS.get(name)) is None:
        known = ", ".join(_PRE_TOKENIZERS)
        raise ValueError(f"the pre-tokenizer {name!r:.60} is not implemented (specjax has {known})")
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    step["use_regex"] = bpe.gpt2_split
    merges = metadata.array("merges", str, [])
    return {
        "normalizer": {"type": "NFC"} if bpe.nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*filter(None, (bpe.split, step))]},
        "model": {
            "type": "BPE",
            "vocab": vocab,
            "merges": merges,
            "ignore_merges": bpe.ignore_merges,
        },
        "decoder": step,
    }, bpe.add_bos


def _sentence_piece(
    metadata: Metadata, vocab: dict[str, int], tokens: list[str], types: list[int]
) -> dict[str, Any]:
    """SentencePiece's BPE joins the two neighbours that make the piece with the best score."""
    scores = metadata.array("scores", float, None) or [0.0] * len(tokens)
    if len(scores) != len(tokens):
        raise ValueError(f"it has {len(tokens)} tokens, but {len(scores)} scores")
    pieces = [text for text, token in vocab.items() if types[token] == TokenType.NORMAL]
    known = set(pieces)
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: -scores[vocab[piece]])
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in known and piece[cut:] in known
    ]
    unknown = next((text for text, i in vocab.items() if types[i] == TokenType.UNKNOWN), None)
    normalizers: list[Any] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[Any] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if metadata.get("add_space_prefix", bool, True):
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    model = {"type": "BPE", "vocab": vocab, "merges": merges, "unk_token": unknown}
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": None,
        "model": model | {"byte_fallback": True, "fuse_unk": True},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _template(metadata: Metadata, tokens: list[str], add_bos: bool) -> dict[str, Any] | None:
    """The post-processor that puts BOS before a text and EOS after it, if the file asks for it."""
    special, single = {}, [{"Sequence": {"id": "A", "type_id": 0}}]
    for name, default, place in (("bos", add_bos, 0), ("eos", False, 2)):
        if metadata.get(f"add_{name}_token", bool, default):
            if not 0 <= (token := metadata.get(f"{name}_token_id", int)) < len(tokens):
                raise ValueError(f"its {name}_token_id={token} is not in the vocabulary")
            text = tokens[token]
            special[text] = {"id": text, "ids": [token], "tokens": [text]}
            single.insert(place, {"SpecialToken": {"id": text, "type_id": 0}})
    if not special:
        return None
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}
