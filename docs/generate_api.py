"""Write api.md from the public names' signatures and docstrings. It needs the torch extra."""

from __future__ import annotations

import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")
_PARTS = "sampling", "cache", "distributed", "torch"
_MODULES = "numbakern", *(f"numbakern.{part}" for part in _PARTS)
_SECTION = re.compile(r"^(Args|Returns|Raises|Example):\n((?:    .*\n?)+)", re.MULTILINE)
_OPENING = """\
# API reference

`python docs/generate_api.py` writes this page from the docstrings.
[Arrays and devices](arrays.md) has the rules that hold for every function."""


def _signature(name: str, value: Any) -> str:
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name != "self"
    ]
    text = re.sub(r"<class '([\w.]+)'>", r"\1", f"{name}{inspect.Signature(bare)}")
    return f"```\n{textwrap.fill(text, 100, subsequent_indent='    ')}\n```"


def _section(match: re.Match[str]) -> str:
    title, body = match[1], textwrap.dedent(match[2]).rstrip()
    if title == "Example":
        return f"```pycon\n{body}\n```\n"
    if title == "Args":
        return re.sub(r"^([*\w]+):", r"- `\1`:", body, flags=re.MULTILINE) + "\n"
    return f"{title}: {body}\n"


def _description(value: Any) -> str:
    """The docstring, with its indented sections as Markdown."""
    return _SECTION.sub(_section, inspect.getdoc(value) or "").rstrip()


def _entry(name: str, value: Any, depth: int) -> Iterator[str]:
    yield f"{'#' * depth} {name}"
    if callable(value) and not (isinstance(value, type) and issubclass(value, Exception)):
        yield _signature(name, value)
    yield _description(value)
    ours = [base for base in getattr(value, "__mro__", ()) if "numbakern" in base.__module__]
    for member in dict.fromkeys(member for base in ours for member in vars(base)):
        attribute = getattr(value, member)
        is_described = inspect.isroutine(attribute) or isinstance(attribute, property)
        if is_described and not member.startswith("_") and attribute.__doc__:
            yield from _entry(f"{name}.{member}", attribute, depth + 1)


def text() -> str:
    parts, first_names = [_OPENING], {}
    for module in map(importlib.import_module, _MODULES):
        parts += [f"## {module.__name__}", _description(module).split("\n\n")[0]]
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            if not callable(value):
                continue
            if value in first_names:
                parts += [f"### {name}", f"The same as `{first_names[value]}`."]
            else:
                first_names[value] = f"{module.__name__}.{name}"
                parts += _entry(name, value, 3)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
