"""The bytes that a token stands for, which may be only part of a character."""

import functools
import re
from collections.abc import Callable
from typing import Any

# How a SentencePiece vocabulary spells a byte that is in none of its pieces.
FALLBACK_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes a printable byte as itself, and the others as characters from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + i): byte for i, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


def bytes_reader(
    decoder: dict[str, Any], spelling: Callable[[int], str], decode: Callable[[list[int]], str]
) -> Callable[[int], bytes]:
    """For the `decoder` of a tokenizer.json, whose tokens have these spellings and this text."""
    stages = {stage.get("type"): stage for stage in decoder.get("decoders", [decoder])}
    if "ByteLevel" in stages:
        return lambda token: _byte_level(spelling(token))
    if "Metaspace" in stages or stages.get("Replace", {}).get("pattern") == {"String": "▁"}:
        read = functools.partial(_sentence_piece, falls_back="ByteFallback" in stages)
        return lambda token: read(spelling(token))
    if stages.keys() <= {"WordPiece", "Fuse", None}:
        # Each token is whole characters, and reads the same after any other.
        return lambda token: decode([token] * 2)[len(decode([token])) :].encode()
    raise ValueError(
        "a token's bytes, which constraints need, are known for a byte-level BPE, a SentencePiece"
        f" or a WordPiece vocabulary, but this one's decoder is {', '.join(map(str, stages))}"
    )


def _byte_level(spelling: str) -> bytes:
    try:
        return bytes([_BYTE_OF[character] for character in spelling])
    except KeyError:  # An added token is plain text.
        return spelling.encode()


def _sentence_piece(spelling: str, falls_back: bool) -> bytes:
    if falls_back and (byte := FALLBACK_BYTE.fullmatch(spelling)):
        return bytes.fromhex(byte[1])
    return spelling.replace("▁", " ").encode()
