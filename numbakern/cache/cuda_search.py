"""What a warp does together to search sets and to list misses."""

from collections.abc import Callable
from typing import Any

from numbakern.cache.misses import LISTED, NONE, Misses
from numbakern.runtime.cuda.collectives import ballot, from_lane, lane_number
from numbakern.runtime.cuda.ptx import (
    load_4_words,
    lower_in_shared_if,
    shared_address,
    shared_array,
    sync_warp,
    thread_number,
)
from numbakern.runtime.language import (
    Pointer,
    atomic_add,
    count_ones,
    helper,
    i32,
    i64,
    local_array,
    u32,
)
from numbakern.runtime.unrolling import unroll

#: The lanes that read one line, four words each.
_TEAM = 8
_team_lines, _team_words = local_array(u32, 4 * _TEAM), local_array(u32, 2 * _TEAM)


def line_searcher(tag_words: int, threads: int) -> Callable[..., Any]:
    """Make ``search(tags, first, wanted)``, for tags of one or two words and blocks of `threads`.

    It gives each lane the place of its tag in the 128 bytes from ``tags + first``, or NONE. A lane
    with nothing to find passes NONE for `first`. Lanes leave their questions and answers in shared
    memory, which takes fewer instructions than shuffles and ballots.
    """
    lane_tags = 4 // tag_words
    firsts, places = shared_array(u32, threads), shared_array(i32, threads)
    sought = shared_array(u32, threads * tag_words)

    @helper
    def read_for_team(source: Pointer[u32], each: i64, words: Pointer[u32]) -> None:
        for piece in unroll(_TEAM * each // 4):
            four = load_4_words(source + (thread_number() & -_TEAM) * each + 4 * piece)
            for i in unroll(4):
                words[4 * piece + i] = four[i]

    @helper
    def search(tags: Pointer[Any], first: i32, wanted: Any) -> i32:
        thread, lines, asked = thread_number(), _team_lines(), _team_words()
        own = i32(lane_tags * (thread & _TEAM - 1))
        firsts()[thread], places()[thread] = max(first, 0), NONE
        for word in unroll(tag_words):
            sought()[thread * tag_words + word] = wanted >> 32 * word
        sync_warp()
        read_for_team(firsts(), 1, asked)
        for turn in unroll(_TEAM):  # a team reads each member's line in turn, all in flight at once
            line = load_4_words(tags + own + asked[turn])
            for i in unroll(4):
                lines[4 * turn + i] = line[i]
        read_for_team(sought(), tag_words, asked)
        answers = shared_address(places() + (thread & -_TEAM))
        for turn in unroll(_TEAM):
            match, tag = i32(NONE), asked + turn * tag_words
            for step in unroll(lane_tags):
                held = lines + (4 * turn + (lane_tags - 1 - step) * tag_words)
                is_equal = (held[0] == tag[0]) & (held[tag_words - 1] == tag[tag_words - 1])
                match = i32(own + lane_tags - 1 - step) if is_equal else match
            lower_in_shared_if(answers + 4 * turn, match, match != NONE)
        sync_warp()
        return places()[thread] if first >= 0 else i32(NONE)

    return search


@helper
def number_misses(misses: Misses, is_missing: bool) -> i32:
    """A new number for each lane that has a miss."""
    missing, start = ballot(is_missing), i32(0)
    if lane_number() == 0 and missing:
        start = atomic_add(misses.tallies + LISTED, count_ones(missing))
    return i32(from_lane(start, 0) + count_ones(u32(missing & (1 << lane_number()) - 1)))
