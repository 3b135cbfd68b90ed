"""Rejection sampling, for top-p, min-p and a large top-k.

An *attempt* draws a few proposals from a prefix of the ordering that contains the kept tokens, and
takes the first that passes every filter. It is then in proportion to its weight among those kept.
One pass over the row judges all the proposals, and if they all fail, the prefix shrinks to the
tokens ahead of them.
"""

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import f32, i32

#: `attempt` draws at most this many proposals.
MAX_PROPOSALS = 32
_DEFAULT_PROPOSALS = 16
#: About ``-ln(1 / 100)``: n proposals all fail with a chance of ``(1 - top_p) ** n``.
_LOG_ODDS = 4.5


@nl.device_function
def proposals_for(top_p: f32) -> i32:
    """Enough that about one attempt in a hundred fails. Other filters keep an unknown share."""
    if top_p < f32(1):
        return i32(nl.at_most(f32(_LOG_ODDS) / top_p - f32(2), f32(MAX_PROPOSALS)))
    return i32(_DEFAULT_PROPOSALS)
