"""Text to tokens and back: a tokenizer, a chat template and the tokens that end a turn."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from gguf import TokenType
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

#: How Llama 3 divides text before merging bytes.
_LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass
class Chat:
    tokenizer: Tokenizer
    template: str | None
    #: The template's `bos_token` and `eos_token`.
    markers: dict[str, str]
    stop_tokens: set[int]

    def encode(self, prompt: str) -> list[int]:
        """The prompt as a user's turn; or as it is, for a model with no chat template."""
        if self.template is None:
            return self.tokenizer.encode(prompt).ids
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        text = environment.from_string(self.template).render(
            messages=[{"role": "user", "content": prompt}],
            add_generation_prompt=True,
            strftime_now=datetime.now().strftime,
            **self.markers,
        )
        return self.tokenizer.encode(text, add_special_tokens=False).ids


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def chat_from_folder(folder: Path) -> Chat:
    tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8"))
    given = _read_json(folder / "tokenizer_config.json")
    template_file = folder / "chat_template.jinja"
    template = (
        template_file.read_text(encoding="utf-8")
        if template_file.exists()
        else given.get("chat_template")
    )
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    markers = {name: given.get(name) or "" for name in ("bos_token", "eos_token")}
    markers = {
        name: text["content"] if isinstance(text, dict) else text for name, text in markers.items()
    }
    stop_tokens = {tokenizer.token_to_id(markers["eos_token"])}
    for name in ("config.json", "generation_config.json"):
        ids = _read_json(folder / name).get("eos_token_id")
        stop_tokens.update(ids if isinstance(ids, list) else [ids])
    return Chat(tokenizer, template, markers, stop_tokens - {None})


def _byte_level(given: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    to_bytes, family = pre_tokenizers.ByteLevel(add_prefix_space=False), given.get("pre", "default")
    llama_3 = [
        pre_tokenizers.Split(Regex(_LLAMA_3_WORDS), "isolated"),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
    ]
    steps = {
        "default": [to_bytes],
        "gpt-2": [to_bytes],
        "smollm": [pre_tokenizers.Digits(individual_digits=True), to_bytes],
        "llama-bpe": llama_3,
    }
    if family not in steps:
        raise ValueError(f"the file's pre-tokenizer is {family!r}; expected one of {list(steps)}")
    merges = [tuple(merge.split(" ")) for merge in given["merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=family == "llama-bpe"))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.Sequence(steps[family]),
        decoders.ByteLevel(),
    )
    return tokenizer


def _sentence_piece(given: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    """SentencePiece stores no merges: any two pieces may join, the best-scoring result first."""
    by_score = sorted(vocabulary, key=lambda piece: -given["scores"][vocabulary[piece]])
    halves = ((piece[:at], piece[at:]) for piece in by_score for at in range(1, len(piece)))
    merges = [(left, right) for left, right in halves if left in vocabulary and right in vocabulary]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [
        decoders.Replace("\u2581", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def chat_from_gguf(metadata: Mapping[str, Any]) -> Chat:
    given = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    build = {"gpt2": _byte_level, "llama": _sentence_piece}.get(given.get("model"))
    if build is None:
        raise ValueError(
            f"the file's tokenizer is {given.get('model')!r}; expected 'gpt2' or 'llama'"
        )
    pieces = given["tokens"]
    tokenizer = build(given, {piece: number for number, piece in enumerate(pieces)})
    tokenizer.add_tokens(
        [
            AddedToken(piece, special=kind == TokenType.CONTROL, normalized=False)
            for piece, kind in zip(pieces, given["token_type"], strict=True)
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    ids = {
        name: given[f"{name}_token_id"]
        for name in ("bos", "eos", "eot", "eom")
        if f"{name}_token_id" in given
    }
    markers = {f"{name}_token": pieces[number] for name, number in ids.items()}
    if given.get("add_bos_token", build is _sentence_piece or given.get("pre") == "llama-bpe"):
        start = {"id": "start", "ids": [ids["bos"]], "tokens": [markers["bos_token"]]}
        tokenizer.post_processor = processors.TemplateProcessing("start $A", special_tokens=[start])
    stop_tokens = {number for name, number in ids.items() if name != "bos"}
    return Chat(tokenizer, metadata.get("tokenizer.chat_template"), markers, stop_tokens)
