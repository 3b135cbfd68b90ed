"""A progress bar for work that turns out to be long."""

import sys
from collections.abc import Collection, Iterable
from typing import TypeVar

T = TypeVar("T")
_QUIET_SECONDS = 1.0


def with_progress(items: Collection[T], title: str) -> Iterable[T]:
    """The items, with a bar on a terminal's standard error once they have taken a second."""
    if len(items) < 2 or not (sys.stderr and sys.stderr.isatty()):
        return items
    from tqdm import tqdm

    return tqdm(items, title, leave=False, delay=_QUIET_SECONDS, unit="")
