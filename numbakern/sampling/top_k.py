"""Finding the key of a row's k-th token, by narrowing a range of keys with histograms."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numbakern.runtime.language import f32, helper, i64, leading_zeros
from numbakern.sampling.ordering import FINE_BITS, cut_above, key_of
from numbakern.sampling.rows import CLASSES, Row
from numbakern.sampling.weighting import Weighting

BIN_BITS = 8
BINS = 1 << BIN_BITS
#: With this few tokens left in the range, they are ranked directly.
MOST_LISTED = 256


class Tallies(NamedTuple):
    """What a device provides. Bin `b` of a tally holds keys about ``b << shift`` below `high`."""

    #: ``classes(row, work, low, high, shift)`` counts the classes whose coarse peak is in range.
    classes: Callable[..., Any]
    #: ``tokens(row, work, low, high, shift)`` counts the tokens in range, and lists the first few.
    tokens: Callable[..., Any]
    #: ``locate(work, k)`` gives the count tallied, the bin of the k-th, and the count before it.
    locate: Callable[..., Any]
    #: ``kth_listed(work, count, k)`` gives the k-th largest of the keys listed.
    kth_listed: Callable[..., Any]


def top_k_cutter(weighting: Weighting, tallies: Tallies) -> Callable[..., Any]:
    """Make ``top_k_cut(row, work, peak, k)``, for a row that has been surveyed."""
    tally_classes, tally_tokens, locate, kth_listed = tallies
    nothing, first_shift = weighting.nothing, weighting.coarse_shift

    @helper
    def bound_from_classes(row: Row, work: Any, peak: f32, k: i64) -> i64:
        """If k classes reach a value, so do k tokens. For small k, few others do."""
        high, lowest = key_of(peak, 0) >> FINE_BITS, (key_of(f32(nothing), 0) >> FINE_BITS) + 1
        shift = first_shift
        while k <= row.segments * CLASSES:
            low = max(high - (BINS << shift) + 1, lowest)
            tally_classes(row, work, low, high, shift)
            count, found, _ = locate(work, k)
            if count >= k:
                return max(high - (found + 1 << shift) + 1, low) << FINE_BITS
            if low == lowest:
                break
            shift += 3
        return cut_above(f32(nothing))

    @helper
    def top_k_cut(row: Row, work: Any, peak: f32, k: i64) -> i64:
        low, high, rank = bound_from_classes(row, work, peak, k), key_of(peak, 0), k
        while low < high:
            shift = max(64 - leading_zeros(high - low) - BIN_BITS, 0)
            tally_tokens(row, work, low, high, shift)
            count, found, ahead = locate(work, rank)
            if count <= rank:
                break
            if count <= MOST_LISTED:
                return kth_listed(work, count, rank)
            rank -= ahead
            high -= found << shift
            low = max(low, high - (1 << shift) + 1)
        return low

    return top_k_cut
