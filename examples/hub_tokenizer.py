"""A tokenizer in the hub's `tokenizer.json` format, run by the `tokenizers` package.

That format is the same before and after the package's version 1.0, where its classes are not.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
from gguf import TokenType

#: How Llama 3 divides text before merging bytes.
_LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
#: The steps before merging, by a GGUF file's name for them.
_PRE_TOKENIZERS = {
    "default": [_BYTES],
    "gpt-2": [_BYTES],
    "smollm": [{"type": "Digits", "individual_digits": True}, _BYTES],
    "llama-bpe": [
        {
            "type": "Split",
            "pattern": {"Regex": _LLAMA_3_WORDS},
            "behavior": "Isolated",
            "invert": False,
        },
        _BYTES | {"use_regex": False},
    ],
}


class HubTokenizer:
    def __init__(self, description: str, opening: list[int] | None = None) -> None:
        loaded = tokenizers.Tokenizer.from_str(description)
        # From version 1.0, only the compiled form encodes.
        self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        if opening is None:
            plain, marked = self.encode("a"), self._tokenizer.encode("a").ids
            opening = marked[: marked.index(plain[0])] if plain else marked
        self.opening = opening

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, tokens: Sequence[int]) -> str:
        """The text, without special tokens."""
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

    def token_of(self, piece: str) -> int | None:
        return self._tokenizer.token_to_id(piece)


def describe_byte_level(given: Mapping[str, Any]) -> str:
    """The `tokenizer.json` for a GGUF file's `tokenizer.ggml` values."""
    family, pieces = given.get("pre", "default"), given["tokens"]
    if family not in _PRE_TOKENIZERS:
        raise ValueError(
            f"the file's pre-tokenizer is {family!r}; expected one of {list(_PRE_TOKENIZERS)}"
        )
    as_written = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": token, "content": piece, "special": kind == TokenType.CONTROL, **as_written}
        for token, (piece, kind) in enumerate(zip(pieces, given["token_type"], strict=True))
        if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
    ]
    model = {
        "type": "BPE",
        "vocab": {piece: token for token, piece in enumerate(pieces)},
        "merges": [merge.split(" ") for merge in given["merges"]],
        "ignore_merges": family == "llama-bpe",
    }
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": added,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": _PRE_TOKENIZERS[family]},
            "decoder": _BYTES,
            "model": model,
        }
    )
