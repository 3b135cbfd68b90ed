"""Command-line options that several benchmarks have."""

from __future__ import annotations

import argparse
from pathlib import Path


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text}; expected 1 or more")
    return int(text)


def file_in_a_folder(text: str) -> Path:
    """A missing folder is refused at once, before a long run could be lost to it."""
    file = Path(text)
    if not file.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {file.parent}")
    return file


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", type=file_in_a_folder, metavar="FILE", help="also write the results here"
    )
