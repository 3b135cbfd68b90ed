"""Small kernels that bring an argument or a result into another form, on both devices."""

import math

from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i64, u8, u32
from numbakern.sampling.rows import MASK_BITS

_Flags = nl.Vec(u8, MASK_BITS)
#: Multiplying by this moves the lowest bit of each of four bytes into the top four bits.
_GATHER_BITS, _LOWEST_BITS = 0x10204080, 0x01010101


@nl.device_function
def _pack_some(flags: Pointer[u8], count: i64) -> u32:
    word = u32(0)
    for bit in nl.span(0, count, 1):
        word = u32(word | (flags[bit] != 0) << bit)
    return word


def _pack_by_words(flags: Pointer[u8]) -> u32:
    if nl.address_of(flags) & 15:
        return _pack_some(flags, MASK_BITS)
    word = u32(0)
    for half in nl.unroll(2):
        fours = nl.load_4_words(flags + 16 * half)
        for i in nl.unroll(4):
            bits = u32((fours[i] & _LOWEST_BITS) * _GATHER_BITS) >> 28
            word = u32(word | bits << 16 * half + 4 * i)
    return word


_pack_all = nl.device_function(
    lambda flags: u32(nl.lanes_to_bits(nl.load(_Flags, flags) > 0)), on_gpu=_pack_by_words
)


@jit.GridStrideKernel
def pack_mask(
    task: i64, count: i64, flags: Pointer[u8], vocabulary: i64, words: Pointer[u32]
) -> None:
    """Grammar bits, words[count], from booleans flags[rows, vocabulary]. A thread owns a word."""
    nl.wait_for_inputs()
    per_row = nl.u64(nl.ceil_div(vocabulary, MASK_BITS))
    for word in nl.my_items(task, count):
        row, in_row = divmod(nl.u64(word), per_row)
        start = i64(in_row) * MASK_BITS
        first, left = flags + (i64(row) * vocabulary + start), vocabulary - start
        words[word] = _pack_all(first) if left >= MASK_BITS else _pack_some(first, left)


@jit.GridStrideKernel
def take_logarithms(task: i64, count: i64, values: Pointer[f32]) -> None:
    """Turn probabilities values[count] into logits, in place. A thread owns a value."""
    nl.wait_for_inputs()
    for at in nl.my_items(task, count):
        values[at] = f32(math.log(values[at])) if values[at] > f32(0) else f32(-math.inf)


@jit.GridStrideKernel
def mirror_indices(task: i64, count: i64, indices: Pointer[i64], last: i64) -> None:
    """Count indices[count] from the other end of their rows. A thread owns an index."""
    nl.wait_for_inputs()
    for at in nl.my_items(task, count):
        indices[at] = last - indices[at]
