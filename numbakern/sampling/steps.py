"""What each device provides, so that the algorithms can be written once for both.

Every step takes a row and `work`, the device's own state, which holds each split's sum of weights.
On a GPU many threads call a step together, and they all get its result.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

#: Radix select takes this many bits at a time.
BIN_BITS = 8
BINS = 1 << BIN_BITS

#: The largest k for `find_candidates`.
MAX_CANDIDATES = 1024
#: Room for the tokens that reach its bound. A list has a few spare slots after them.
MAX_GATHERED = 2 * MAX_CANDIDATES - 4


class Steps(NamedTuple):
    #: ``reduce_row(row, work, needs)`` is the online softmax. It gives the row's maximum.
    reduce_row: Callable[..., Any]
    #: ``sum_kept(row, work, row_max, cut)`` sums each split again, over what `cut` keeps.
    sum_kept: Callable[..., Any]
    #: ``total_weight(row, work)`` adds up the splits' sums.
    total_weight: Callable[..., Any]
    #: ``draw(row, work, row_max, cut, uniforms)`` gives the key of a token, by weight.
    draw: Callable[..., Any]
    #: ``seek(row, work, row_max, target)`` gives the key of the last token with weight that has at
    #: most `target` of the weight before it in the row.
    seek: Callable[..., Any]
    #: ``attempt(row, work, row_max, cut, floor, budget, draws, output, numbers)`` draws a proposal
    #: for each of `numbers`, and gives the index of the first that reaches the value `floor` and
    #: fits the budget, if it is not 0. Failing that, it gives `NO_TOKEN` and a cut that drops all
    #: the proposals, and does `sum_kept` for it.
    attempt: Callable[..., Any]
    #: ``fits(row, work, row_max, cut, budget)`` tells whether what `cut` keeps is under the budget,
    #: or that is 0. It leaves the splits' sums as they are.
    fits: Callable[..., Any]
    #: ``exact_cut(row, work, row_max, low, budget)`` gives the budget's cut, if that is above
    #: `low`, and the amount that it keeps. For logits, the budget must count.
    exact_cut: Callable[..., Any]
    #: `exact_cut`, for any budget.
    weighed_cut: Callable[..., Any]
    #: ``find_candidates(row, work, row_max, low, k)``: see `topk.make_find_candidates`.
    find_candidates: Callable[..., Any]
    #: ``draw_candidate(row, keys, count, floor, top_p, whole, uniforms, draft)`` draws an index
    #: from sorted keys, or gives `NO_TOKEN`. Top-p measures the weight `whole`, or the candidates'
    #: own if that is 0. A draft's probabilities, if not null, are first taken off theirs.
    draw_candidate: Callable[..., Any]
    #: ``filter_candidates(row, keys, count, floor, top_p, whole)`` gives the last key that
    #: `draw_candidate` could draw, and the weight of all those.
    filter_candidates: Callable[..., Any]
    #: ``candidates_cut(row, work, keys, count)`` gives everyone the last key of the candidates,
    #: and their weight. Only the threads that lead need to pass them.
    candidates_cut: Callable[..., Any]
    #: ``leads()`` tells whether this thread is among those that finish a row, and find candidates.
    leads: Callable[..., Any]
    #: ``goes_on(work)`` is false for a task that only helps with the first reduction.
    goes_on: Callable[..., Any]
    #: ``end_pass(work)`` comes between two reductions.
    end_pass: Callable[..., Any]
    #: ``sync()`` waits for the threads that share a row.
    sync: Callable[..., Any]
    #: ``restart(work)`` lets a task, or a cluster of one block, reduce another row after a `sync`.
    restart: Callable[..., Any]
    #: ``write_row(row, work, epilogue, target, start)`` writes the row at `start`: see `epilogue`.
    write_row: Callable[..., Any]
