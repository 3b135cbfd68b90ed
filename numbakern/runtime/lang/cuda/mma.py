"""A warp's products of 16 rows by 8 columns, each eight words long. Every lane must call them.

Lane ``4 * g + t`` holds these words:

| Operand | Words, in order |
|---|---|
| rows | word t of row g and of row g + 8, then word t + 4 of both |
| columns | words t and t + 4 of column g |
| sums | columns 2t and 2t + 1 of row g, then of row g + 8 |
"""

from typing import Any

from numba import types

from numbakern.runtime.lang.core import (
    device_function,
    f32,
    float_bits,
    fma,
    i32,
    u32,
    word_to_float,
)
from numbakern.runtime.lang.cuda.collectives import lane_index, shuffle
from numbakern.runtime.lang.cuda.ptx import instruction, is_ampere
from numbakern.runtime.lang.loops import span

MMA_ROWS, MMA_COLUMNS = 16, 8
_Words = tuple[u32, u32, u32, u32]
_Floats = tuple[f32, f32, f32, f32]


def _product(form: str, dtype: Any, sums: int, rows: int, columns: int) -> Any:
    """Make a function of a lane's words of the rows, then of the columns, then its sums."""
    numbers = iter(range(2 * sums + rows + columns))
    operands = (
        "{" + ", ".join(f"${next(numbers)}" for _ in range(count)) + "}"
        for count in (sums, rows, columns, sums)
    )
    text = f"mma.sync.aligned.{form} {', '.join(operands)};"
    inputs = [u32] * (rows + columns) + [dtype] * sums
    return instruction(text, types.UniTuple(dtype, sums), *inputs, ordered=True)


_16_rows_of_8_halves = _product("m16n8k8.row.col.f32.f16.f16.f32", f32, 4, 2, 1)
_16_rows_of_16_halves = _product("m16n8k16.row.col.f32.f16.f16.f32", f32, 4, 4, 2)
_16_rows_of_8_tf32 = _product("m16n8k8.row.col.f32.tf32.tf32.f32", f32, 4, 4, 2)
_16_rows_of_16_bfloat16s = _product("m16n8k16.row.col.f32.bf16.bf16.f32", f32, 4, 4, 2)
#: Lane ``16 * n + 8 * i + g`` gives the shared address of words 4i to 4i + 3 of column 8n + g.
#: Each lane gets its words of eight columns, and then of any next eight.
load_8_columns, load_16_columns = (
    instruction(
        f"ldmatrix.sync.aligned.m8n8.x{count}.shared.b16 {{{words}}}, [${count}];",
        types.UniTuple(u32, count),
        i32,
        ordered=True,
    )
    for count, words in ((2, "$0, $1"), (4, "$0, $1, $2, $3"))
)


@device_function
def mma_16_bfloat16s(rows: _Words, front: u32, back: u32, sums: _Floats) -> _Floats:
    """From Ampere on."""
    a, b, c, d = sums
    return _16_rows_of_16_bfloat16s(rows[0], rows[1], rows[2], rows[3], front, back, a, b, c, d)


@device_function
def mma_16_halves(rows: _Words, front: u32, back: u32, sums: _Floats) -> _Floats:
    a, b, c, d = sums
    if is_ampere():
        return _16_rows_of_16_halves(rows[0], rows[1], rows[2], rows[3], front, back, a, b, c, d)
    a, b, c, d = _16_rows_of_8_halves(rows[0], rows[1], front, a, b, c, d)
    return _16_rows_of_8_halves(rows[2], rows[3], back, a, b, c, d)


@device_function
def _add_8_tf32(rows: _Words, front: u32, back: u32, sums: _Floats) -> _Floats:
    a, b, c, d = sums
    return _16_rows_of_8_tf32(rows[0], rows[1], rows[2], rows[3], front, back, a, b, c, d)


@device_function
def _head(word: u32) -> u32:
    """The 11 significant bits that a tensor core reads of a float32."""
    return u32(word & 0xFFFFE000)


@device_function
def _tail(word: u32) -> u32:
    return u32(float_bits(word_to_float(word) - word_to_float(_head(word))))


@device_function
def _add_by_shuffles(upper: u32, lower: u32, column: u32, sums: _Floats) -> _Floats:
    (a, b, c, d), lane = sums, lane_index()
    for word in span(0, 4, 1):
        top = word_to_float(shuffle(upper, lane & 28 | word))
        bottom = word_to_float(shuffle(lower, lane & 28 | word))
        left = word_to_float(shuffle(column, (lane & 3) * 8 + word))
        right = word_to_float(shuffle(column, (lane & 3) * 8 + word + 4))
        a, b = fma(top, left, a), fma(top, right, b)
        c, d = fma(bottom, left, c), fma(bottom, right, d)
    return a, b, c, d


@device_function
def mma_8_floats(rows: _Words, has_tails: bool, front: u32, back: u32, sums: _Floats) -> _Floats:
    """Add products of float32, to about 20 bits, as three products of their heads and tails.

    Rows without tails are halves or bfloat16. Tensor cores round sums toward zero, so keep them
    short. Before Ampere, this is ordinary arithmetic.
    """
    a, b, c, d = rows
    if not is_ampere():
        return _add_by_shuffles(c, d, back, _add_by_shuffles(a, b, front, sums))
    if has_tails:
        tails = _tail(a), _tail(b), _tail(c), _tail(d)
        sums = _add_8_tf32(tails, _head(front), _head(back), sums)
        rows = _head(a), _head(b), _head(c), _head(d)
    sums = _add_8_tf32(rows, _tail(front), _tail(back), sums)
    return _add_8_tf32(rows, _head(front), _head(back), sums)
