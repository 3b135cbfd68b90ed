"""Writing activations for the GPU's GEMM, as its tensor cores read them from shared memory.

They are stored as [k-blocks, tokens, 128 bytes], so a token tile's k-block is one span. A *k-block*
is 64 inputs in 16 bits, or 32 in float32. Its 16-byte piece p lies at ``p ^ place % 8``, by the
token's place in its tile; this *swizzle* spreads eight tokens over all banks. Inputs past the end
are zero.

Any order of a group's inputs will do, if the weights have the same one. Each lane of the GEMM
decodes two whole quads of a group, `quad_gap` apart, and the inputs are ordered to meet those.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.linear.activations.cuda import read_pairs
from numbakern.linear.formats import EXPONENT_MASK, GROUP, MANTISSA_BITS, WORD_BYTES
from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32

K_BLOCK_WORDS, SWIZZLE_TOKENS = 32, 8
#: The `quad_gap` of 16-bit weights, which are not decoded and so keep their order.
IN_ORDER = 0
MOST_THREADS = 512
#: A thread's inputs at a time are a few runs.
RUN, _RUNS = 8, 4
THREAD_INPUTS, ALL_RUNS = RUN * _RUNS, (1 << _RUNS) - 1
_FEW_TOKENS = 32
_some_runs, _one_piece = nl.local_array(f32, RUN * _RUNS), nl.local_array(u32, 4)
_warp_maxima = nl.shared_array(i32, MOST_THREADS // nl.WARP)
#: Halves put a token's largest value between 2**14 and 2**15. NaN and infinity stay what they are.
_TOP_EXPONENT = 14 << MANTISSA_BITS
#: The bits of the smallest normal float32, and the sum of those of a power of two and its inverse.
_SMALLEST_NORMAL, _INVERSE_SUM = 1 << MANTISSA_BITS, 254 << MANTISSA_BITS


class Swizzled(NamedTuple):
    words: Pointer[u32]
    tokens: i64
    k_blocks: i32
    #: The dtype, as in `nl.Floats`.
    code: i32
    quad_gap: i32
    #: [tokens]: the power of two by which each token is divided. Absent if none is.
    divisors: Pointer[f32]


def k_block_inputs(code: int) -> int:
    return GROUP if code == nl.FLOAT32_CODE else 2 * GROUP


nl.device_function(k_block_inputs)


def swizzled_bytes(tokens: int, k_blocks: int) -> int:
    return tokens * (WORD_BYTES * K_BLOCK_WORDS * k_blocks)


def threads_for(xq: Swizzled) -> int:
    warps = nl.ceil_div(xq.k_blocks * k_block_inputs(xq.code), nl.WARP * RUN * _RUNS)
    return min(max(warps, 1) * nl.WARP, MOST_THREADS)


@nl.device_function
def _unpack_run(words: Any, code: i32, values: Pointer[f32]) -> None:
    for i in nl.unroll(4):
        wide = nl.word_to_float(words[i] << 16), nl.word_to_float(words[i] & 0xFFFF0000)
        pair = nl.halves_to_floats(words[i]) if code == nl.FLOAT16_CODE else wide
        values[2 * i], values[2 * i + 1] = pair


@nl.device_function
def read_runs(x: nl.Floats, start: i64, left: i64, gap: i64, values: Pointer[f32]) -> None:
    """Runs that start `gap` apart. Zeros follow the `left` values that exist from `start` on."""
    size, nothing = 4 if x.code == nl.FLOAT32_CODE else 2, (u32(0), u32(0), u32(0), u32(0))
    first = nl.address_of(x.data) + start * size
    if first & 15 or left & RUN - 1:
        for run in nl.unroll(_RUNS):
            read_pairs(x, start + run * gap, left - run * gap, RUN // 2, 2, values + run * RUN)
    elif x.code == nl.FLOAT32_CODE:
        for quad in nl.unroll(2 * _RUNS):
            at = quad // 2 * gap + quad % 2 * 4
            words = nl.global_4_words(first + 4 * at) if at < left else nothing
            for i in nl.unroll(4):
                values[4 * quad + i] = nl.word_to_float(words[i])
    else:
        for run in nl.unroll(_RUNS):
            words = nl.global_4_words(first + 2 * run * gap) if run * gap < left else nothing
            _unpack_run(words, x.code, values + run * RUN)


@nl.device_function
def _divisor_bits(own_exponent: i32) -> i32:
    _warp_maxima()[nl.warp_index()] = nl.warp_max(own_exponent)
    nl.sync_block()
    is_warp = nl.lane_index() * nl.WARP < nl.block_size()
    largest = nl.warp_max(_warp_maxima()[nl.lane_index()] if is_warp else i32(0))
    return i32(max(largest - _TOP_EXPONENT, _SMALLEST_NORMAL))


@nl.device_function
def _transpose(piece: Pointer[u32], bit: i64) -> None:
    """That bit of a word's number trades places with that bit of its lane's."""
    is_upper = nl.lane_index() & bit != 0
    for other in nl.unroll(2):
        low, high = piece + other * (3 - bit), piece + (other * (3 - bit) + bit)
        received = nl.shuffle_xor(low[0] if is_upper else high[0], bit)
        low[0], high[0] = (received, high[0]) if is_upper else (low[0], received)


@nl.device_function
def _to_16_bits(xq: Swizzled, values: Pointer[f32], inverse: f32) -> tuple[u32, u32, u32, u32]:
    """The four lanes of a group each get a piece, whose word t is for the GEMM's lane t."""
    piece = _one_piece()
    for i in nl.unroll(4):
        low, high = values[2 * i] * inverse, values[2 * i + 1] * inverse
        is_half = xq.code == nl.FLOAT16_CODE
        piece[i] = nl.floats_to_halves(low, high) if is_half else nl.floats_to_bfloat16s(low, high)
    if xq.quad_gap != IN_ORDER:
        _transpose(piece, 1)
    if xq.quad_gap == 1:
        _transpose(piece, 2)
    if xq.quad_gap == 4:
        return piece[0], piece[2], piece[1], piece[3]
    return piece[0], piece[1], piece[2], piece[3]


@nl.device_function
def _write_run(
    xq: Swizzled, token: i64, place: i32, run: i32, values: Pointer[f32], inverse: f32
) -> None:
    own, stride = xq.words + token * K_BLOCK_WORDS, xq.tokens * K_BLOCK_WORDS
    if xq.code != nl.FLOAT32_CODE:
        piece = _to_16_bits(xq, values, inverse)
        if run >> 3 < xq.k_blocks:
            nl.store_4_words(own + ((run >> 3) * stride + 4 * ((run ^ place) & 7)), piece)
    elif run >> 2 < xq.k_blocks:
        for half in nl.unroll(2):
            quad = 2 * (run & 3) + half
            number = quad if xq.quad_gap == 1 else 2 * (quad & 3) + (quad >> 2)
            target = own + ((run >> 2) * stride + 4 * ((number ^ place) & 7))
            nl.store_4_words(target, nl.load_4_words(values + 4 * half))


def make_write_token(read: Callable[..., Any], locate: Callable[..., Any]) -> Callable[..., Any]:
    """Make ``write(source, start, columns, xq, targets, copies, runs)``, for a whole thread block.

    `read` is like `read_runs`. ``locate(targets, copy)`` gives the token that a copy becomes, if
    that is not negative, and its place. A thread writes those of its runs whose bits are set in
    `runs`. A token that the block cannot hold at once is read twice.
    """

    @nl.device_function
    def write(
        source: Any, start: i64, columns: i64, xq: Swizzled, targets: Any, copies: i32, runs: i32
    ) -> None:
        values, own, gap = _some_runs(), RUN * nl.thread_index(), RUN * nl.block_size()
        # A block with fewer threads than the most holds the whole token.
        rounds = nl.ceil_div(
            u32(xq.k_blocks * k_block_inputs(xq.code)), THREAD_INPUTS * MOST_THREADS
        )
        exponent, inverse = i32(0), f32(1)
        for turn in nl.span(1 - rounds if nl.address_of(xq.divisors) else 0, rounds, 1):
            first = own + abs(turn) * _RUNS * gap
            read(source, start + first, columns - first, gap, values)
            if turn <= 0 and nl.address_of(xq.divisors):
                for i in nl.unroll(THREAD_INPUTS):
                    exponent = max(exponent, i32(nl.float_bits(values[i]) & EXPONENT_MASK))
                if turn < 0:
                    continue
                exponent = _divisor_bits(exponent)
                inverse = nl.bits_to_float(_INVERSE_SUM - exponent)
            for copy in nl.span(0, copies, 1):
                token, place = locate(targets, copy)
                if token >= 0 and first == 0 and nl.address_of(xq.divisors):
                    xq.divisors[token] = nl.bits_to_float(exponent)
                for run in nl.unroll(_RUNS):
                    if token >= 0 and runs >> run & 1:
                        number = i32((first + run * gap) // RUN)
                        _write_run(xq, token, place, number, values + run * RUN, inverse)

    return write


_write_token = make_write_token(read_runs, nl.device_function(lambda token, _: (token, i32(token))))


# The bounds keep it to 56 registers, which fit beside the blocks of a narrow GEMM.
@jit.cuda_kernel(MOST_THREADS + 2 * nl.WARP, 2)
def swizzle_activations(
    x: nl.Floats, columns: i64, xq: Swizzled, flags: Pointer[u32], flag_count: i32
) -> None:
    """Write x[M, K] as swizzled k-blocks. A thread block owns a token, or a quarter of its runs.

    It also clears the GEMM's `flags`, which spares a launch.
    """
    token, runs = i64(u32(nl.block_index())), i32(ALL_RUNS)
    if nl.block_count() > xq.tokens:
        token, runs = token // _RUNS, i32(1 << token % _RUNS)
    nl.wait_for_inputs()
    _write_token(x, token * columns, columns, xq, token, i32(1), runs)
    if nl.grid_thread() < flag_count:
        for flag in nl.span(nl.grid_thread(), flag_count, min(nl.grid_size(), flag_count)):
            flags[flag] = 0


def swizzle(
    context: Any, x: nl.Floats, columns: int, xq: Swizzled, flags: Any, flag_count: int
) -> None:
    """With few tokens, a thread's own time is all that counts, and so it gets less to do."""
    blocks = xq.tokens * _RUNS if xq.tokens <= _FEW_TOKENS else xq.tokens
    arguments = x, columns, xq, flags, flag_count
    context.launch(swizzle_activations, blocks, *arguments, threads=threads_for(xq))
