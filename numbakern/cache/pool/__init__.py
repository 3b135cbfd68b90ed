"""Pool: decode the row at each position's address, and add up each bag's rows in float32."""

from typing import Any, NamedTuple

from numbakern.cache import requests
from numbakern.cache.requests import Request, feature_at
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.host.checks import check_choice, is_list
from numbakern.runtime.host.tracing import fixed, pure
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32, u64

MODES = ("sum", "mean", "none")
SUM, MEAN, UNPOOLED, BY_FEATURE = range(4)
#: A launch of `store_means` brings this many words, with a bit for each feature.
_WORDS, _WORD_BITS = 4, 64


class Pooling(NamedTuple):
    weights: Pointer[f32]  # [positions], if not null
    out: nl.Floats  # [batch, columns], or [positions, columns] without pooling
    columns: i64
    mode: i32
    means: Pointer[i64]  # for `BY_FEATURE`, a bit for each feature


@pure
def _words_of(mode: Any, features: int) -> tuple[Any, ...]:
    words = tuple(mode[: features + 1])
    if len(words) != features:
        found = len(words) if len(words) < features else "too many"
        raise ValueError(f"mode has {found} entries; expected one for each of {features} features")
    return words


def parse_mode(mode: Any, features: int) -> tuple[int, int]:
    """`Pooling.mode`, and the bits of `Pooling.means`."""
    if not is_list(mode):
        return MODES.index(check_choice("mode", mode, MODES)), 0
    words = fixed(_words_of(mode, features))
    modes = [MODES.index(check_choice("an entry of mode", w, MODES[:UNPOOLED])) for w in words]
    if len(set(modes)) == 1:
        return modes[0], 0
    return BY_FEATURE, int("".join(map(str, reversed(modes))), 2)


def means_bytes(features: int) -> int:
    return nl.ceil_div(features, _WORDS * _WORD_BITS) * _WORDS * _WORD_BITS // 8


@jit.GridStrideKernel
def store_means(task: i64, means: Pointer[u64], a: u64, b: u64, c: u64, d: u64) -> None:
    """means: [4]. Unlike an upload, arguments can be captured in a graph. There is one item."""
    nl.wait_for_inputs()
    for _ in nl.my_items(task, 1):
        means[0], means[1], means[2], means[3] = a, b, c, d


def launch_store_means(context: Any, address: int, means: int, features: int) -> None:
    for first in range(0, features, _WORDS * _WORD_BITS):
        words = ((means >> first + i * _WORD_BITS) % 2**_WORD_BITS for i in range(_WORDS))
        context.launch_items(store_means, 1, 0, address + first // 8, *words)


@nl.device_function
def describe_bag(
    request: Request, pooling: Pooling, bag: i64
) -> tuple[Pointer[i64], i64, i64, i64, f32]:
    """A bag's feature, first and end positions, start in the result, and factor.

    Without pooling, each position is a bag.
    """
    if pooling.mode == UNPOOLED:
        return feature_at(request, bag), bag, bag + 1, bag * pooling.columns, f32(1)
    number = u32(u32(bag) // u32(request.batch))  # far quicker than with signs and 64 bits
    feature, sample = (
        request.features + i64(number) * requests.FIELDS,
        bag - i64(number) * request.batch,
    )
    first, end = request.starts[bag], request.starts[bag + 1]
    is_mean = pooling.mode == MEAN
    if pooling.mode == BY_FEATURE:
        is_mean = pooling.means[i64(number) >> 6] >> (i64(number) & _WORD_BITS - 1) & 1 != 0
    factor = f32(1) / f32(max(end - first, 1)) if is_mean else f32(1)
    return feature, first, end, sample * pooling.columns + feature[requests.COLUMN], factor
