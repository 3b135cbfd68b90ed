"""What a kernel leaves in memory about a row, for one that then reads the row again."""

from typing import NamedTuple

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64
from numbakern.sampling.rows import Kept

#: Of int64.
SUMMARY_WORDS = 4
#: A row's verdict on its draft token. Zeroed memory has none. A rejected token has still to be
#: replaced.
NO_VERDICT, ACCEPTED, REJECTED, REPLACED = range(4)
#: Places among a summary's 32-bit halves, after its cut.
_ROW_MAX, _INVERSE_SUM, _SCALE, _SOFTCAP, _TOKEN, _VERDICT = range(2, 2 * SUMMARY_WORDS)


class Summary(NamedTuple):
    kept: Kept
    scale: f32
    softcap: f32
    token: i32  # a draw from `kept`, or the replacement
    verdict: i32


@nl.device_function
def write_summary(summaries: Pointer[i64], number: i64, summary: Summary) -> None:
    words = summaries + number * SUMMARY_WORDS
    floats, integers = nl.cast(words, f32), nl.cast(words, i32)
    words[0], floats[_ROW_MAX], floats[_INVERSE_SUM] = summary.kept
    floats[_SCALE], floats[_SOFTCAP] = summary.scale, summary.softcap
    integers[_TOKEN], integers[_VERDICT] = summary.token, summary.verdict


@nl.device_function
def read_summary(summaries: Pointer[i64], number: i64) -> Summary:
    words = summaries + number * SUMMARY_WORDS
    floats, integers = nl.cast(words, f32), nl.cast(words, i32)
    kept = Kept(words[0], floats[_ROW_MAX], floats[_INVERSE_SUM])
    return Summary(kept, floats[_SCALE], floats[_SOFTCAP], integers[_TOKEN], integers[_VERDICT])
