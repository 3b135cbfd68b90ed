"""Multiplying a k-block's fragments by a staged token tile, on tensor cores.

A lane's sums are [tokens / 8, row blocks, `MMA_SUMS`], in the order of `runtime.lang.cuda.mma`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.linear.activations.cuda_swizzled import K_BLOCK_WORDS
from numbakern.linear.gemm.cuda_configs import TileConfig
from numbakern.linear.gemm.cuda_fragments import FRAGMENT_WORDS
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, u32

MMA_SUMS = 4
_COLUMN_WORDS = nl.MMA_COLUMNS * K_BLOCK_WORDS


class Product(NamedTuple):
    #: ``start(sums, fragments, activations)``.
    start: Callable[..., Any]
    #: ``wait(sums)``, before which none of those three may change.
    wait: Callable[..., Any]
    #: The same, for all but the last product.
    wait_for_earlier: Callable[..., Any]


@nl.device_function
def _already_done(sums: Pointer[f32]) -> None:
    return None


def _wgmma(code: int, width: int) -> Product:
    issue = nl.warpgroup_product("f16" if code == nl.FLOAT16_CODE else "bf16", width)

    @nl.device_function
    def start(sums: Pointer[f32], fragments: Pointer[u32], xq: Pointer[u32]) -> None:
        issue(sums, fragments, nl.shared_address(xq))

    return Product(start, nl.warpgroup_wait(width, 0), nl.warpgroup_wait(width, 1))


def _mma(code: int, width: int, row_blocks: int) -> Product:
    mma = nl.mma_16_halves if code == nl.FLOAT16_CODE else nl.mma_16_bfloat16s
    column_mmas = width // nl.MMA_COLUMNS

    @nl.device_function
    def add(sums: Pointer[f32], fragments: Pointer[u32], front: u32, back: u32) -> None:
        for block in nl.unroll(row_blocks):
            a, c = fragments + block * FRAGMENT_WORDS, sums + block * MMA_SUMS
            rows, before = (a[0], a[1], a[2], a[3]), (c[0], c[1], c[2], c[3])
            c[0], c[1], c[2], c[3] = mma(rows, front, back, before)

    @nl.device_function
    def start(sums: Pointer[f32], fragments: Pointer[u32], xq: Pointer[u32]) -> None:
        """Step by step, so that few fragments and columns are in registers at a time."""
        lane = nl.lane_index()
        token, half = lane & 7 | lane >> 1 & 8, lane >> 3 & 1
        for step in nl.unroll(4):
            own = xq + (token * K_BLOCK_WORDS + 4 * (2 * step + half ^ lane & 7))
            for first in nl.unroll(nl.ceil_div(column_mmas, 2)):
                address = nl.shared_address(own + 2 * first * _COLUMN_WORDS)
                if 2 * first + 1 < column_mmas:
                    a, b, c, d = nl.load_16_columns(address)
                    add(sums + (2 * first + 1) * row_blocks * MMA_SUMS, fragments + 4 * step, c, d)
                else:
                    a, b = nl.load_8_columns(address)
                add(sums + 2 * first * row_blocks * MMA_SUMS, fragments + 4 * step, a, b)

    return Product(start, _already_done, _already_done)


def _tf32(has_tails: bool, width: int) -> Product:
    # Each MMA on a sum waits for the one before it, so those on several sums take turns.
    column_mmas = width // nl.MMA_COLUMNS
    together = min(column_mmas, 4)
    some_partials = nl.local_array(f32, together * MMA_SUMS)
    some_quads = nl.local_array(u32, together * 4)

    @nl.device_function
    def add_quads(partials: Pointer[f32], fragments: Pointer[u32], own: Pointer[u32]) -> None:
        quads = some_quads()
        for n in nl.unroll(together):
            nl.store_4_words(quads + 4 * n, nl.load_4_words(own + n * _COLUMN_WORDS))
        for step in nl.unroll(2):
            a = fragments + 4 * step
            for n in nl.unroll(together):
                c, b = partials + n * MMA_SUMS, quads + (4 * n + 2 * step)
                rows, before = (a[0], a[1], a[2], a[3]), (c[0], c[1], c[2], c[3])
                c[0], c[1], c[2], c[3] = nl.mma_8_floats(rows, has_tails, b[0], b[1], before)

    @nl.device_function
    def start(sums: Pointer[f32], fragments: Pointer[u32], xq: Pointer[u32]) -> None:
        token, partials = nl.lane_index() >> 2, some_partials()
        word = token * K_BLOCK_WORDS + 4 * (2 * (nl.lane_index() & 3) ^ token)
        for turn in nl.unroll(column_mmas // together):
            own = xq + turn * together * _COLUMN_WORDS
            for i in nl.unroll(together * MMA_SUMS):
                partials[i] = f32(0)
            add_quads(partials, fragments, own + word)
            add_quads(partials, fragments + 8, own + (word ^ 4))
            for i in nl.unroll(together * MMA_SUMS):
                sums[turn * together * MMA_SUMS + i] += partials[i]

    return Product(start, _already_done, _already_done)


@functools.cache
def product_for(config: TileConfig, width: int, code: int, has_tails: bool) -> Product:
    """Weights without tails fit TF32, which has the 11 significant bits of a half."""
    if code == nl.FLOAT32_CODE:
        return _tf32(has_tails, width)
    return _wgmma(code, width) if config.uses_wgmma else _mma(code, width, config.row_blocks)
