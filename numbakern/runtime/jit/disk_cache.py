"""Compiled code on disk. The folder is disposable: any entry can be built again.

An entry's name ends in a digest of the package's sources, and one of all else that shapes its code.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.resources
import os
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib.resources.abc import Traversable
from pathlib import Path

import llvmlite
import numba
import numpy as np

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_ENTRY_NAME = re.compile(r"[\w.-]+-([0-9a-f]{12})[0-9a-f]{12}")
#: Environments with other versions may share the folder. The most recently used ones stay.
_OTHER_VERSIONS_KEPT = 3
#: Numba's settings are taken to shape code, except for these.
_HARMLESS_SETTING = re.compile(r"NUM_THREADS|THREADING_LAYER|CACHE_DIR|DISABLE_JIT")


def folder() -> Path:
    """`NUMBAKERN_CACHE_DIR`, or else ``numbakern`` in the user's cache folder."""
    if chosen := os.environ.get("NUMBAKERN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "numbakern")


def _sources(package: Traversable) -> Iterator[bytes]:
    for entry in sorted(package.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir() and entry.name != "__pycache__":
            yield from _sources(entry)
        elif entry.name.endswith((".py", ".pyc")):
            yield entry.name.encode() + entry.read_bytes()


def _version_on_disk() -> str | None:
    with contextlib.suppress(OSError):  # an upgrade may be under way
        sources = _sources(importlib.resources.files("numbakern"))
        return hashlib.sha256(b"\0".join(sources)).hexdigest()[:12]
    return None


_IMPORTED_VERSION = _version_on_disk()


@functools.cache
def package_versions(*names: str) -> list[str]:
    """Read from metadata, because importing them takes longer than a warm start."""
    found = (importlib.metadata.distributions(name=name) for name in names)
    return [package.version for packages in found for package in packages]


def _toolchain() -> str:
    # numba-cuda adds settings to Numba's when it is imported, from the same variables.
    settings = {
        **{name: value for name, value in os.environ.items() if name.startswith("NUMBA_")},
        **{
            name: repr(value)
            for name, value in vars(numba.config).items()
            if name.isupper() and not name.startswith("CUDA_")
        },
    }
    shaping = sorted(item for item in settings.items() if not _HARMLESS_SETTING.search(item[0]))
    versions = numba.__version__, llvmlite.__version__, np.__version__, package_versions("gguf")
    return repr((sys.version, sys.flags.optimize, versions, shaping))


def load_or_build(name: str, target: str, build: Callable[[], bytes]) -> bytes:
    """The stored code of the package's function `name`, which is built and stored if need be."""
    version = _IMPORTED_VERSION
    # Once the sources have changed, this process may have modules of both versions.
    if version is None or _version_on_disk() != version:
        return build()
    key = hashlib.sha256(repr((name, target, _toolchain())).encode()).hexdigest()[:12]
    path = folder() / f"{name}-{version}{key}"
    code = _read(path)
    if code is None:
        code = build()
    with contextlib.suppress(OSError):  # without a writable folder, each process compiles
        if _read(path) is None and _version_on_disk() == version:
            _write(path, code)
            _prune(path.parent, version)
        os.utime(path)
    return code


def _read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    checksum, code = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return code if hashlib.sha256(code).digest() == checksum else None


def _write(path: Path, code: bytes) -> None:
    """Rename a finished file into place, so that other processes never read half of one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        draft = Path(staging, "entry")
        draft.write_bytes(hashlib.sha256(code).digest() + code)
        draft.replace(path)


def _prune(cache: Path, current: str) -> None:
    versions = defaultdict(list)
    for path in cache.iterdir():
        if (named := _ENTRY_NAME.fullmatch(path.name)) and named[1] != current:
            versions[named[1]].append(path)
    by_age = sorted(versions.values(), key=lambda paths: -max(p.stat().st_mtime for p in paths))
    for paths in by_age[_OTHER_VERSIONS_KEPT:]:
        for path in paths:
            if _read(path) is not None:  # a file without our checksum is someone else's
                path.unlink()
