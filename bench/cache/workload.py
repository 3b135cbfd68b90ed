"""The cache benchmark's options, tables and requests."""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import numbakern as nk
from bench.harness.case import require
from bench.harness.options import positive
from bench.harness.setting import Setting

#: The shape of the recorded times. The CPU's peers need copies, so it gets fewer tables.
GPU_TABLES, CPU_TABLES, ROWS, DIM, BATCH, POOLING, LOAD_FACTOR = 50, 10, 10**6, 128, 100, 100, 0.2
_ZIPF_EXPONENT = 1.05
_CODE_BITS = {"int8": 8, "int4": 4}
#: A row starts with its scale and bias, as halves.
_HEADER_BYTES, _ROW_ALIGNMENT = 4, 16


def _share(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not above 0 and at most 1")
    return float(text)


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("cache", f"The batch is --batches, by default {BATCH}.")
    for flag, kind, default, meaning in (
        ("--tables", positive, None, f"default: {GPU_TABLES} on a GPU, {CPU_TABLES} on the CPU"),
        ("--table-rows", positive, ROWS, "in each table"),
        ("--dim", positive, DIM, "values in a row"),
        ("--pooling", positive, POOLING, "indices in the average bag"),
        ("--cached-share", _share, 1.0, "of the tables; the others live on the device"),
        ("--load-factor", _share, LOAD_FACTOR, "the share of their rows that the cache holds"),
    ):
        meaning += f" (default: {default})" * (default is not None)
        group.add_argument(flag, type=kind, default=default, metavar="N", help=meaning)
    group.add_argument(
        "--bags",
        nargs="+",
        choices=("equal", "varied"),
        default=["equal", "varied"],
        help="their lengths (default: both)",
    )
    group.add_argument(
        "--fbgemm",
        type=Path,
        metavar="FOLDER",
        help="fbgemm_gpu in an unpacked CUDA wheel (default: the installed one)",
    )
    group.add_argument(
        "--file-folder",
        type=Path,
        metavar="FOLDER",
        help="on the disk to read tables from (default: the temporary folder)",
    )
    group.add_argument(
        "--trace",
        type=Path,
        metavar="FILE",
        help="also replay a .npy of item ids, or a .npz that has them as 'rows'",
    )


class Request(NamedTuple):
    indices: Any
    offsets: Any


def draw_offsets(rng: np.random.Generator, tables: int, batch: int, count: int) -> np.ndarray:
    """Bags that total `count`. Tables differ in their mean length, and bags around that mean."""
    shares = rng.exponential(size=(tables, 1)) * rng.exponential(size=(tables, batch))
    return np.append(0, rng.multinomial(count, shares.ravel() / shares.sum()).cumsum())


class Workload:
    """Tables of random codes, end to end in one buffer, which is pinned for a GPU."""

    def __init__(self, setting: Setting, count: int, rows: int, row_type: str = "int8") -> None:
        self.setting, self.rng, self.rows = setting, np.random.default_rng(0), rows
        self.dim, self._bits = setting.options.dim, _CODE_BITS[row_type]
        self.cached_tables = math.ceil(count * setting.options.cached_share)
        self.key_count = self.cached_tables * rows
        row_bytes = _HEADER_BYTES + math.ceil(self.dim * self._bits / 8)
        self.stride = math.ceil(row_bytes / _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        size = -(-rows * self.stride // 128) * 128
        self.weights = (nk.cache.pinned_empty if setting.is_gpu else np.empty)(
            count * size, np.uint8
        )
        first = self.rng.integers(0, 256, (rows, self.stride), np.uint8)
        first[:, :_HEADER_BYTES] = np.float16([2 / 255, -1]).view(np.uint8)
        is_code, self.tables = np.uint8(np.arange(self.stride) >= _HEADER_BYTES), []
        for number in range(count):
            data = self.weights[number * size :][: first.size].reshape(first.shape)
            np.bitwise_xor(first, is_code * np.uint8(number % 256), out=data)
            self.tables.append(nk.EmbeddingTable(data, row_type, self.dim))

    def cache(
        self, policy: str, load_factor: float | None = None, kind: Any = nk.EmbeddingCache
    ) -> nk.EmbeddingCache:
        resident = len(self.tables) - self.cached_tables
        return kind(
            self.tables,
            device=self.setting.device,
            policy=policy,
            load_factor=load_factor or self.setting.options.load_factor,
            placement=["cache"] * self.cached_tables + ["device"] * resident,
            on_bad_input="skip",
        )

    def requests(
        self, count: int, batch: int, pooling: int, is_varied: bool, is_zipf: bool = False
    ) -> list[Request]:
        xp, rng, size = self.setting.xp, self.rng, len(self.tables) * batch * pooling
        if is_zipf:
            running = np.cumsum(np.arange(1, self.rows + 1) ** -_ZIPF_EXPONENT)
            draws = xp.asarray(rng.random((count, size)) * running[-1])
            scattered = xp.asarray(np.random.default_rng(1).permutation(self.rows))
            indices = scattered[xp.searchsorted(xp.asarray(running), draws)]
        else:
            indices = xp.asarray(rng.integers(0, self.rows, (count, size)))
        equal = np.arange(0, size + 1, pooling)
        return [
            Request(
                some,
                xp.asarray(
                    draw_offsets(rng, len(self.tables), batch, size) if is_varied else equal
                ),
            )
            for some in indices
        ]

    def _decode(self, rows: np.ndarray) -> np.ndarray:
        header, packed = np.split(rows, [_HEADER_BYTES], axis=1)
        scale, bias = header.copy().view(np.float16).astype(float).T
        starts = np.arange(self.dim) * self._bits
        codes = packed[:, starts // 8] >> starts % 8 & 2**self._bits - 1
        return codes * scale[:, None] + bias[:, None]

    def check_pooled(self, pooled: Any, request: Request, who: str = "numbakern") -> None:
        """The first and last sample of the batch, over every table."""
        indices, offsets, pooled = map(self.setting.to_numpy, (*request, pooled))
        for sample in (0, len(pooled) - 1):
            sums = []
            for bag, table in zip(
                range(sample, len(offsets), len(pooled)), self.tables, strict=False
            ):
                rows = table.data[indices[offsets[bag] : offsets[bag + 1]]]
                sums.append(self._decode(rows).sum(0))
            is_close = np.allclose(pooled[sample], np.concatenate(sums), rtol=1e-4, atol=1e-2)
            require(is_close, f"{who} pooled the wrong values")
