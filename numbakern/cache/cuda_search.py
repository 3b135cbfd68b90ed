"""What a warp does together to search sets and to list misses."""

from collections.abc import Callable
from typing import Any

from numbakern.cache.misses import LISTED, NONE, Misses
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, i32, i64, u32

#: The lanes that read one line, four words each.
_TEAM = 8
_team_lines, _team_words = nl.local_array(u32, 4 * _TEAM), nl.local_array(u32, 2 * _TEAM)


def line_searcher(tag_words: int, threads: int) -> Callable[..., Any]:
    """Make ``search(tags, first, wanted)``, for tags of one or two words and blocks of `threads`.

    It gives each lane the place of its tag in the 128 bytes from ``tags + first``, or NONE. A lane
    with nothing to find passes NONE for `first`. Lanes leave their questions and answers in shared
    memory, which takes fewer instructions than shuffles and ballots.
    """
    lane_tags = 4 // tag_words
    firsts, places = nl.shared_array(u32, threads), nl.shared_array(i32, threads)
    sought = nl.shared_array(u32, threads * tag_words)

    @nl.device_function
    def read_for_team(source: Pointer[u32], each: i64, words: Pointer[u32]) -> None:
        for piece in nl.unroll(_TEAM * each // 4):
            four = nl.load_4_words(source + (nl.thread_index() & -_TEAM) * each + 4 * piece)
            for i in nl.unroll(4):
                words[4 * piece + i] = four[i]

    @nl.device_function
    def search(tags: Pointer[Any], first: i32, wanted: Any) -> i32:
        thread, lines, asked = nl.thread_index(), _team_lines(), _team_words()
        own = i32(lane_tags * (thread & _TEAM - 1))
        firsts()[thread], places()[thread] = max(first, 0), NONE
        for word in nl.unroll(tag_words):
            sought()[thread * tag_words + word] = wanted >> 32 * word
        nl.sync_warp()
        read_for_team(firsts(), 1, asked)
        for turn in nl.unroll(
            _TEAM
        ):  # a team reads each member's line in turn, all in flight at once
            line = nl.load_4_words(tags + own + asked[turn])
            for i in nl.unroll(4):
                lines[4 * turn + i] = line[i]
        read_for_team(sought(), tag_words, asked)
        answers = nl.shared_address(places() + (thread & -_TEAM))
        for turn in nl.unroll(_TEAM):
            match, tag = i32(NONE), asked + turn * tag_words
            for step in nl.unroll(lane_tags):
                held = lines + (4 * turn + (lane_tags - 1 - step) * tag_words)
                is_equal = (held[0] == tag[0]) & (held[tag_words - 1] == tag[tag_words - 1])
                match = i32(own + lane_tags - 1 - step) if is_equal else match
            nl.lower_in_shared_if(answers + 4 * turn, match, match != NONE)
        nl.sync_warp()
        return places()[thread] if first >= 0 else i32(NONE)

    return search


@nl.device_function
def number_misses(misses: Misses, is_missing: bool) -> i32:
    """A new number for each lane that has a miss."""
    missing, start = nl.ballot(is_missing), i32(0)
    if nl.lane_index() == 0 and missing:
        start = nl.atomic_add(misses.tallies + LISTED, nl.popcount(missing))
    return i32(nl.shuffle(start, 0) + nl.popcount(u32(missing & (1 << nl.lane_index()) - 1)))
