"""Compiled kernels on disk. The folder is disposable: any entry can be built again."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import llvmlite
import numba

_RUNTIME = Path(__file__).parent
_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    """`NUMBAKERN_CACHE_DIR`, or else ``numbakern`` in the user's cache folder."""
    if chosen := os.environ.get("NUMBAKERN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "numbakern")


@functools.cache
def _digest_of_sources(package: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def load_or_build(name: str, source: Path, target: str, build: Callable[[], bytes]) -> bytes:
    """Return the stored code of the kernel `name`, building and storing it if need be.

    An entry serves only while `target`, the compilers, the runtime's sources and those in the
    folder of `source` are unchanged: a kernel may inline a helper from any of them.
    """
    sources = _digest_of_sources(_RUNTIME), _digest_of_sources(source.parent)
    compilers = sys.version, numba.__version__, llvmlite.__version__
    key = hashlib.sha256(repr((name, target, sources, compilers)).encode()).hexdigest()
    path = folder() / f"{name}-{key[:24]}"
    code = _read(path)
    if code is None:
        code = build()
        _write(path, code)
    return code


def _read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    digest, code = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def _write(path: Path, code: bytes) -> None:
    """Rename a finished file into place, so that other processes never read half of one."""
    with contextlib.suppress(OSError):  # without a writable folder, each process compiles
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            draft = Path(staging, "entry")
            draft.write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(path)
