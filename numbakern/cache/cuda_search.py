"""What a warp does together to search sets and to list misses."""

from collections.abc import Callable
from typing import Any

from numbakern.cache.misses import LISTED, NONE, Misses
from numbakern.runtime.cuda.collectives import ballot, from_lane, lane_number
from numbakern.runtime.cuda.ptx import stream_4_words
from numbakern.runtime.language import (
    Pointer,
    address_of,
    atomic_add,
    count_ones,
    helper,
    i32,
    local_array,
    trailing_zeros,
    u32,
)
from numbakern.runtime.unrolling import unroll

#: The lanes that read one line, four words each.
_TEAM = 8
_team_words = local_array(u32, 4 * _TEAM)


def line_searcher(tag_words: int) -> Callable[..., Any]:
    """Make ``search(tags, first, wanted)``, for tags of one or two words.

    It gives each lane the place of its tag in the 128 bytes from ``tags + first``, or NONE. A lane
    with nothing to find passes NONE for `first`.
    """
    lane_tags = 4 // tag_words

    @helper
    def search(tags: Pointer[Any], first: i32, wanted: Any) -> i32:
        team, member, words = lane_number() & -_TEAM, lane_number() & _TEAM - 1, _team_words()
        for turn in unroll(_TEAM):  # a team reads each member's line in turn, all in flight at once
            start = tags + u32(max(from_lane(first, team + turn), 0) + lane_tags * member)
            line = stream_4_words(address_of(start))
            for i in unroll(4):
                words[4 * turn + i] = line[i]
        place = i32(NONE)
        for turn in unroll(_TEAM):
            tag, match = from_lane(wanted, team + turn), i32(NONE)
            for step in unroll(lane_tags):
                i = lane_tags - 1 - step
                is_equal = words[4 * turn + tag_words * i] == u32(tag)
                if tag_words == 2:
                    is_equal &= words[4 * turn + tag_words * (i + 1) - 1] == u32(tag >> 32)
                match = i32(lane_tags * member + i) if is_equal else match
            finders = u32(ballot(match >= 0) >> team & 0xFF)
            found = from_lane(match, team + trailing_zeros(u32(finders | 0x80)))
            if turn == member:
                place = found
        return place if first >= 0 else i32(NONE)

    return search


@helper
def number_misses(misses: Misses, is_missing: bool) -> i32:
    """A new number for each lane that has a miss."""
    missing, start = ballot(is_missing), i32(0)
    if lane_number() == 0 and missing:
        start = atomic_add(misses.tallies + LISTED, count_ones(missing))
    return i32(from_lane(start, 0) + count_ones(u32(missing & (1 << lane_number()) - 1)))
