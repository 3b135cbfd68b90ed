"""Mapping the files of a GGUF model, and checking that they belong together."""

from __future__ import annotations

import mmap
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from numbakern.gguf.header import Tensor, check_start, read_header

_PART_NAME = re.compile(r"(.*)-\d{5}(-of-)\d{5}(\.gguf)", re.IGNORECASE)


class Stamp(NamedTuple):
    """What tells one version of a file from another without reading it."""

    size: int
    modified_ns: int

    @classmethod
    def of(cls, file: Path | int) -> Stamp:
        status = os.stat(file)
        return cls(status.st_size, status.st_mtime_ns)


class Part(NamedTuple):
    #: Absolute, but with its links kept: a download cache's targets lack the parts' names.
    path: Path
    stamp: Stamp
    data: mmap.mmap
    metadata: dict[str, Any]
    tensors: list[Tensor]


def check_path(path: Any) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path is of type {type(path).__name__}; expected a file's path")
    return Path(path)


def _map_part(path: Path) -> Part:
    with path.open("rb") as file:
        stamp = Stamp.of(file.fileno())
        check_start(path, file.read(64))
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return Part(path.absolute(), stamp, data, *read_header(path, data))


def _paths_of_parts(path: Path, count: int) -> list[Path]:
    named, paths = _PART_NAME.fullmatch(path.name), []
    if named and count < 10**5:  # the names have five digits
        stem, of, suffix = named.groups()
        paths = [path.with_name(f"{stem}-{n + 1:05}{of}{count:05}{suffix}") for n in range(count)]
    if path not in paths:
        raise ValueError(
            f"{path} is one of {count} parts; expected a name like x-00001-of-{count:05}.gguf"
        )
    return paths


def _check_belongs(part: Part, number: int, given: Part) -> None:
    """`number` counts from 0, as "split.no" does. Only "split.count" must be present."""
    count, total = given.metadata["split.count"], given.metadata.get("split.tensors.count")
    expected = {"split.count": count, "split.no": number, "split.tensors.count": total}
    found = {"split.count": None} | part.metadata
    for key, value in expected.items():
        if value is not None and found.get(key, value) != value:
            raise ValueError(
                f"{part.path} is not part {number + 1} of {count} of this model: "
                f"its {key} is {found[key]!r}; expected {value!r}"
            )


def map_parts(path: Path) -> list[Part]:
    """The file at `path`, or in order all the parts of which it is one."""
    given = _map_part(path)
    count = given.metadata.get("split.count", 1)
    if not isinstance(count, int) or count <= 1:
        return [given]
    parts = []
    for number, other in enumerate(_paths_of_parts(path, count)):
        try:
            parts.append(given if other == path else _map_part(other))
        except FileNotFoundError as error:
            cause = f"Part {number + 1} of {count} of a split GGUF file is missing"
            raise FileNotFoundError(error.errno, cause, str(other)) from None
        _check_belongs(parts[-1], number, given)
    total = sum(len(part.tensors) for part in parts)
    if (expected := given.metadata.get("split.tensors.count", total)) != total:
        counts = ", ".join(f"{len(part.tensors)} in {part.path.name}" for part in parts)
        raise ValueError(f"{path} has a wrong part: tensors number {counts}; expected {expected!r}")
    return parts
