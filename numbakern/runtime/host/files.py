"""Writing a file so that it is either whole or as it was."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a path to write, whose file takes the place of `path` if the block succeeds.

    Whoever has the old file open or mapped goes on reading the old bytes. As with `open`, a
    symbolic link is followed and the permissions stay.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"path is {os.fspath(path)!r}, which is no regular file; expected one")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"path is {os.fspath(path)!r}; expected one in an existing folder")
    # In a folder of its own, a file gets the usual permissions and is private until it is whole.
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())  # or a power cut could leave the new name without its bytes
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
