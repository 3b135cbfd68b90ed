"""Mixtures of experts: each of T tokens is multiplied by k of a stack's E matrices.

A *pair* is a token and one of its k choices. A call has these steps, on either device:

| Step | Does |
|---|---|
| route | Sorts the pairs by expert, and cuts each expert's into *segments* |
| gather | Quantizes each segment's inputs, as `activations` would for a batch of its own |
| multiply | Runs the ordinary GEMV or GEMM on each segment, into float32 results in sorted order |
| combine | Adds up a token's results, in the order of its choices |

`moe` gathers and multiplies twice. The second gather applies the gated activation function as it
reads. Launches are sized for the most segments that any routing makes, so the host never reads ids.
"""

import math
from typing import Any, NamedTuple

from numbakern.linear.formats import Format
from numbakern.linear.repack import Tiles
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Lanes, Pointer, f32, i32, i64, u32

#: In a stack, and among one token's choices.
MOST_EXPERTS = 4096
#: A segment's words: its expert, its first position, its number of pairs, and on the CPU its first
#: row of activations. Unused segments have no pairs.
SEGMENT_WORDS = 4
_LOG2_E = math.log2(math.e)


class Product(NamedTuple):
    """A stack and its bias[E, N], as the host passes them to `multiply`."""

    format: Format
    quantize_x: bool
    #: The dtype of its inputs, as in `nl.Floats`.
    x_code: int
    #: Of the first expert.
    tiles: Tiles
    expert_words: int
    bias: nl.Floats


class Routing(NamedTuple):
    """The pairs, and what the route step writes about them."""

    ids: nl.Integers
    pairs: i64
    experts: i64
    #: [pairs]: a pair's place in sorted order, or -1 if its id is outside the stack.
    positions: Pointer[i32]
    #: [pairs]: on the CPU, the inverse. On a GPU, a pair's place in its segment, modulo 8.
    order: Pointer[i32]
    segments: Pointer[u32]
    most_segments: i64


class Gating(NamedTuple):
    """``g * sigmoid(linear * g + cubic * g**3) * (u + shift)``, with g and |u| cut to `limit`."""

    linear: f32
    cubic: f32
    shift: f32
    limit: f32


#: One plus tanh(z) is twice sigmoid(2 * z).
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
ACTIVATIONS = {
    "silu": Gating(1, 0, 0, math.inf),
    "gelu_tanh": Gating(_GELU_SLOPE, 0.044715 * _GELU_SLOPE, 0, math.inf),
    "swiglu_oai": Gating(1.702, 0, 1, 7),
}


class Inputs(NamedTuple):
    """What is gathered: the rows of x, or the gate's and up's results in sorted order."""

    values: nl.Floats
    #: Absent for x.
    ups: Pointer[f32]
    columns: i64
    stride: i64
    #: The pairs that share a row of x.
    row_pairs: u32
    gating: Gating


def inputs_from_x(x: Any, columns: int, row_pairs: int) -> Inputs:
    return Inputs(nl.floats(x), nl.ABSENT, columns, columns, row_pairs, Gating(0, 0, 0, 0))


def most_segments(pairs: int, experts: int, segment_pairs: int) -> int:
    """Only an expert's last segment can be short."""
    return min(pairs, experts + pairs // segment_pairs)


@nl.device_function
def start_of_inputs(inputs: Inputs, pair: i64, position: i64) -> i64:
    row = position if nl.address_of(inputs.ups) else i64(u32(pair) // inputs.row_pairs)
    return row * inputs.stride


@nl.device_function
def apply_gating(gating: Gating, gate: Lanes, up: Lanes) -> Lanes:
    """The products with zero keep a NaN, which the limits would drop."""
    spoiled = gate * f32(0) + up * f32(0)
    g = nl.at_most(gate, gating.limit)
    u = nl.at_least(nl.at_most(up, gating.limit), -gating.limit)
    power = g * nl.fma(gating.cubic * g, g, gating.linear) * f32(_LOG2_E)
    # One of the two is 1, so neither overflows.
    rising, falling = (
        nl.exp2(nl.at_most(power, f32(0))),
        nl.exp2(nl.at_most(f32(0) - power, f32(0))),
    )
    return nl.fma(g * (rising / (rising + falling)), u + gating.shift, spoiled)
