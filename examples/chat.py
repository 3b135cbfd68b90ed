"""Text to tokens and back: a tokenizer, a chat template and the tokens that end a turn."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from hub_tokenizer import HubTokenizer, describe_byte_level
from jinja2.sandbox import ImmutableSandboxedEnvironment
from sentence_piece import SentencePiece


@dataclass
class Chat:
    #: Its `opening` is the model's start token, if it has one, in a list.
    tokenizer: HubTokenizer | SentencePiece
    template: str | None
    #: The template's `bos_token` and `eos_token`.
    markers: dict[str, str]
    stop_tokens: set[int]

    def encode(self, prompt: str) -> list[int]:
        """The prompt as a user's turn; or as it is, for a model with no chat template."""
        if self.template is None:
            return self.tokenizer.opening + self.tokenizer.encode(prompt)
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        text = environment.from_string(self.template).render(
            messages=[{"role": "user", "content": prompt}],
            add_generation_prompt=True,
            strftime_now=datetime.now().strftime,
            **self.markers,
        )
        return self.tokenizer.encode(text)

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text as the tokens arrive, in whole characters."""
        # The last tokens that were shown stay as context, since a text's first space may be cut.
        context, waiting = [], []
        for token in tokens:
            waiting.append(token)
            text = self._text_after(context, waiting)
            if text and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text
                context, waiting = waiting, []
        if text := self._text_after(context, waiting):
            yield text

    def _text_after(self, context: list[int], tokens: list[int]) -> str:
        return self.tokenizer.decode(context + tokens)[len(self.tokenizer.decode(context)) :]


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def chat_from_folder(folder: Path) -> Chat:
    tokenizer = HubTokenizer((folder / "tokenizer.json").read_text(encoding="utf-8"))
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
    stop_tokens = {tokenizer.token_of(markers["eos_token"])}
    for name in ("config.json", "generation_config.json"):
        ids = _read_json(folder / name).get("eos_token_id")
        stop_tokens.update(ids if isinstance(ids, list) else [ids])
    return Chat(tokenizer, template, markers, stop_tokens - {None})


def chat_from_gguf(metadata: Mapping[str, Any]) -> Chat:
    given = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    kind = given.get("model")
    if kind not in ("gpt2", "llama"):
        raise ValueError(f"the file's tokenizer is {kind!r}; expected 'gpt2' or 'llama'")
    pieces = given["tokens"]
    ids = {
        name: given[f"{name}_token_id"]
        for name in ("bos", "eos", "eot", "eom")
        if f"{name}_token_id" in given
    }
    if kind == "llama":
        ids = {"bos": 1, "eos": 2} | ids  # SentencePiece's defaults, which old files rely on
    has_opening = given.get("add_bos_token", kind == "llama" or given.get("pre") == "llama-bpe")
    opening = [ids["bos"]] if has_opening else []
    if kind == "llama":
        scores = given.get("scores", [0.0] * len(pieces))
        prefixes_space = given.get("add_space_prefix", True)
        tokenizer = SentencePiece(pieces, scores, given["token_type"], opening, prefixes_space)
    else:
        tokenizer = HubTokenizer(describe_byte_level(given), opening)
    markers = {f"{name}_token": pieces[number] for name, number in ids.items()}
    stop_tokens = {number for name, number in ids.items() if name != "bos"}
    return Chat(tokenizer, metadata.get("tokenizer.chat_template"), markers, stop_tokens)
