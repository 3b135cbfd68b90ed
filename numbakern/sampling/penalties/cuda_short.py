"""Penalties in place on the GPU, for histories so short that a table would take far longer."""

from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import i32, i64, u32
from numbakern.sampling.penalties import Histories, history_of, subtracted_for
from numbakern.sampling.rows import Logits
from numbakern.sampling.rows.patches import repeated

MOST_SHORT_IDS = 128
_PADDING = -1
_tokens = nl.shared_array(i32, MOST_SHORT_IDS)


@jit.cuda_kernel(MOST_SHORT_IDS)
def penalize_short_histories(logits: Logits, histories: Histories) -> None:
    """Penalize logits[rows, vocabulary] in place, without biases.

    A block owns a row, and a thread one of its ids. A token is changed by its first thread.
    """
    nl.wait_for_inputs()
    number, own = i64(nl.block_index()), nl.thread_index()
    history = history_of(histories, number)
    generated, prompted, _ = history.lists
    count, token = i32(generated.end - generated.start), i64(_PADDING)
    if own < count:
        token = nl.read_integer(generated.entries, generated.start + own)
    elif own < history.length:
        token = nl.read_integer(prompted.entries, prompted.start + (own - count))
    token = token if 0 <= token < logits.vocabulary else _PADDING
    _tokens()[own] = token
    nl.sync_block()
    if token == _PADDING:
        return
    at, earlier, times = number * logits.stride + token, i32(0), i32(0)
    value = nl.read_float(logits.values, at)
    for first in nl.span(0, history.length, 4):
        others = nl.load_4_words(_tokens() + first)
        for i in nl.unroll(4):
            is_same = others[i] == u32(token)
            earlier = i32(earlier + (is_same & (i32(first + i) < own)))
            times = i32(times + (is_same & (i32(first + i) < count)))
    if not earlier:
        value = repeated(value, history.repetition) - subtracted_for(history, i64(times))
        nl.write_float(logits.values, at, value)
