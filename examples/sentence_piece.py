"""SentencePiece's tokenizer, as llama.cpp reads it from a GGUF file.

It has no list of merges, and breaks ties by position, so the `tokenizers` package cannot stand in.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence

from gguf import TokenType

_SPACE = "\u2581"
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)


class SentencePiece:
    def __init__(
        self,
        pieces: Sequence[str],
        scores: Sequence[float],
        kinds: Sequence[int],
        opening: list[int],
        prefixes_space: bool,
    ) -> None:
        self.opening, self._prefix = opening, " " if prefixes_space else ""
        self._pieces, self._scores, self._kinds = pieces, scores, kinds
        self._tokens = {piece: token for token, piece in enumerate(pieces)}
        atomic = (
            piece
            for piece, kind in zip(pieces, kinds, strict=True)
            if piece and kind in (*_SPECIAL, TokenType.USER_DEFINED)
        )
        #: Found in the text before anything merges. Where two overlap, the longer wins.
        self._atomic = sorted(atomic, key=lambda piece: -len(piece.encode()))

    def encode(self, text: str) -> list[int]:
        tokens = []
        for part in self._split_at_atomic_pieces(text):
            if isinstance(part, int):
                tokens.append(part)
            elif part:
                # Every run of text gets the prefix, even one that already starts with a space.
                for symbol in self._merge((self._prefix + part).replace(" ", _SPACE)):
                    tokens += self._tokens_of(symbol)
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        """The text, without special tokens."""
        data = b"".join(map(self._bytes_of, tokens))
        return data.decode(errors="replace").removeprefix(self._prefix)

    def _split_at_atomic_pieces(self, text: str) -> list[str | int]:
        parts: list[str | int] = [text]
        for piece in self._atomic:
            if piece in text:
                parts = [smaller for part in parts for smaller in self._split(part, piece)]
        return parts

    def _split(self, part: str | int, piece: str) -> Iterator[str | int]:
        first, *others = part.split(piece) if isinstance(part, str) else [part]
        yield first
        for run in others:
            yield from (self._tokens[piece], run)

    def _merge(self, text: str) -> list[str]:
        """Join the neighbours that make the best-scoring piece, leftmost first, until none do."""
        # Each symbol is a span of the text, which can be looked up from either side.
        end_of = {at: at + 1 for at in range(len(text))}
        start_of = {at + 1: at for at in range(len(text))}
        candidates: list[tuple[float, int, int, int]] = []

        def offer(middle: int) -> None:
            if middle in start_of and middle in end_of:
                start, end = start_of[middle], end_of[middle]
                if (token := self._tokens.get(text[start:end])) is not None:
                    heapq.heappush(candidates, (-self._scores[token], start, middle, end))

        for middle in range(1, len(text)):
            offer(middle)
        while candidates:
            _, start, middle, end = heapq.heappop(candidates)
            if end_of.get(start) == middle and end_of.get(middle) == end:
                del end_of[middle], start_of[middle]
                end_of[start], start_of[end] = end, start
                offer(start)
                offer(end)
        return [text[start:end] for start, end in end_of.items()]

    def _tokens_of(self, symbol: str) -> list[int]:
        pieces = [symbol] if symbol in self._tokens else [f"<0x{b:02X}>" for b in symbol.encode()]
        if not all(piece in self._tokens for piece in pieces):
            raise ValueError(f"the vocabulary has no {symbol!r}; expected it, or its bytes")
        return [self._tokens[piece] for piece in pieces]

    def _bytes_of(self, token: int) -> bytes:
        piece, kind = self._pieces[token], self._kinds[token]
        if kind == TokenType.BYTE:
            return bytes([int(piece[1:-1], 16)])
        return b"" if kind in _SPECIAL else piece.replace(_SPACE, " ").encode()
