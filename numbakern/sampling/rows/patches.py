"""A row's *patches*: what biases and penalties make of the few tokens that they change.

`penalties` writes them before a draw, and readers lay them over the logits. They are words, of
which the first is 0 if the row has none. After `HEADER_WORDS`, each device has its own layout:

| Device | First | Then, for each patched token in order |
|---|---|---|
| CPU | The patches before each tile, and in all | `PATCH_WORDS`, which `patched` applies |
| GPU | For each tile and lane, its patches' bits and the first one's place | Its final value |

A CPU thread applies a patch when its tile is in the cache anyway. A GPU lane cannot pick a register
by an index, so it tests a bit for each of its tokens.
"""

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32

HEADER_WORDS = 2
#: On the CPU. The token is an integer, and the others are floats.
PATCH_WORDS = 4
TOKEN, BIAS, REPETITION, SUBTRACTED = range(PATCH_WORDS)


def _repeated_without_branch(value: f32, repetition: f32) -> f32:
    """A logit's sign is unpredictable. With these operands second, a CPU keeps NaN."""
    return nl.at_least(f32(0), value) / repetition + nl.at_most(f32(0), value) * repetition


#: ``repeated(value, repetition)`` divides a positive logit, and multiplies a negative one.
repeated = nl.device_function(
    _repeated_without_branch,
    on_gpu=lambda value, repetition: value / repetition if value > f32(0) else value * repetition,
)


@nl.device_function
def patched(value: f32, patch: Pointer[u32]) -> f32:
    floats = nl.cast(patch, f32)
    return repeated(value + floats[BIAS], floats[REPETITION]) - floats[SUBTRACTED]


@nl.device_function
def patches_in_tile(patches: Pointer[u32], tiles: i64, tile: i64) -> tuple[Pointer[u32], i64]:
    """On the CPU, for a row of `tiles`: the first, and their words."""
    starts = patches + HEADER_WORDS
    first, end = i64(starts[tile]), i64(starts[tile + 1])
    return starts + (tiles + 1 + first * PATCH_WORDS), (end - first) * PATCH_WORDS


@nl.device_function
def bit_for(index: i32) -> i32:
    """On a GPU, where a token's bit is in the table: those that one lane holds share a word."""
    return i32(index & -1024 | (index & 0x7C) << 3 | index >> 5 & 0x1C | index & 3)


@nl.device_function
def patches_from(patches: Pointer[u32], index: i32) -> tuple[u32, Pointer[f32]]:
    """On a GPU: the bits of a lane's tokens from `index` on, and the values of those set."""
    bit = bit_for(index)
    bits, first = nl.load_2_words(patches + (HEADER_WORDS + 2 * (bit >> 5)))
    before = nl.popcount(u32(bits & (1 << (bit & 31)) - 1))
    return u32(bits >> (bit & 31)), nl.cast(patches, f32) + i32(first + before)


@nl.device_function
def overlay(
    values: Pointer[f32], count: i64, bits: u32, replacements: Pointer[f32], allowed: u32
) -> None:
    """On a GPU, for those of `count` tokens in registers whose bits are also set in `allowed`."""
    wanted = u32(bits & allowed)
    for i in nl.unroll(count):
        if wanted & 1 << i:
            values[i] = replacements[nl.popcount(u32(bits & (1 << i) - 1))]
