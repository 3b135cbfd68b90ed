"""Tracing: running a public function on symbols, to write down what it does as flat Python.

A `Symbol` behaves as the value that it stands for, and records each operation. Where the function
branches on one, or needs it as a plain number, the trace gets a *guard*. The source that comes out
checks all its guards first, and then has the function's *effects*: allocations and launches.
Tracing itself has no effects.

Traced code must not apply `type` or `is` to a symbol, since Python lets no object intercept those.
`isinstance` works.
"""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])
#: The value of what an effect gives.
_UNKNOWN = object()
_VARIABLE = re.compile(r"\bv\d+\b")


class UntraceableError(Exception):
    """Calls that pass the guards so far must run as ordinary Python."""


class TooEarlyError(Exception):
    """This call must run as ordinary Python, to set up what a later one of its kind can use."""


class Trace:
    def __init__(self) -> None:
        #: The globals of the source.
        self.constants: dict[str, Any] = {}
        #: A variable and an expression without effects; or, for a guard, no variable.
        self._checks: list[tuple[str, str]] = []
        self._effects: list[str] = []
        self._cleanups: list[list[str]] = []
        self._derived: dict[str, Symbol] = {}
        self._names: dict[int, str] = {}

    def text(self, value: Any) -> str:
        value = _simplified(value)
        if type(value) is Symbol:
            return value._text
        if type(value) is tuple:
            return "(" + "".join(f"{self.text(item)}, " for item in value) + ")"
        if value is None or type(value) in (int, bool):
            return f"({value})"
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self.constants[name] = value
        return name

    def call_text(self, function: Any, arguments: Any, keywords: Any) -> str:
        named = (f"{name}={self.text(value)}" for name, value in keywords.items())
        return f"{self.text(function)}({', '.join([*map(self.text, arguments), *named])})"

    def guard(self, condition: str) -> None:
        if ("", condition) not in self._checks:
            self._checks.append(("", condition))

    def derive(self, expression: str, function: Callable[..., Any], *operands: Any) -> Any:
        """The symbol for `expression`, which has no effects and is ``function(*operands)``."""
        values = [_value_of(operand) for operand in operands]
        if any(value is _UNKNOWN for value in values):
            return self.effect(expression)
        if expression not in self._derived:
            value = function(*values)
            symbol = self._derived[expression] = Symbol(self, f"({expression})", value)
            if not (callable(value) or type(value) is bool):  # these are quickest in place
                symbol._text = self._new_variable()
                self._checks.append((symbol._text, expression))
        return _simplified(self._derived[expression])

    def read(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function that has no effects, now and in each replay."""
        return self.derive(self.call_text(function, arguments, {}), function, *arguments)

    def effect(self, expression: str) -> Symbol:
        symbol = Symbol(self, self._new_variable(), _UNKNOWN)
        self._add_effect(f"{symbol._text} = {expression}")
        return symbol

    def open_block(self, header: str, cleanup: str = "") -> None:
        """Put all later effects under ``with`` or ``try``."""
        self._add_effect(header)
        self._cleanups.append(["finally:", f"    {cleanup}"] if cleanup else [])

    def _add_effect(self, line: str) -> None:
        self._effects.append("    " * len(self._cleanups) + line)

    def _new_variable(self) -> str:
        return f"v{len(self._checks) + len(self._effects)}"

    def close(self) -> None:
        """Symbols and their trace would form a cycle, which would keep the call's arrays alive."""
        self._derived.clear()

    def drop_effects(self) -> None:
        self._effects, self._cleanups = [], []

    def source(self, result: str, on_miss: str) -> list[str]:
        """The lines of a function's body, which gives `on_miss` unless every guard holds."""
        effects = [*self._effects, "    " * len(self._cleanups) + f"return {result}"]
        for depth, cleanup in reversed(list(enumerate(self._cleanups))):
            effects += ["    " * depth + line for line in cleanup]
        checks, used = ["    pass"], set(_VARIABLE.findall("\n".join(effects)))
        for variable, expression in reversed(self._checks):
            if not variable:
                checks.append(f"    if not ({expression}): return {on_miss}")
            elif variable in used:
                checks.append(f"    {variable} = {expression}")
            else:
                continue
            used.update(_VARIABLE.findall(expression))
        return ["try:", *reversed(checks), "except Exception:", f"    return {on_miss}", *effects]


class Symbol:
    __slots__ = ("_is_fixed", "_text", "_trace", "_value")
    __array_ufunc__ = None  # so that NumPy's scalars leave operators to this class
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, trace: Trace, text: str, value: Any) -> None:
        self._trace, self._text, self._value, self._is_fixed = trace, text, value, False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def _known(self) -> Any:
        if self._value is _UNKNOWN:
            raise UntraceableError
        return self._value

    def __bool__(self) -> bool:
        holds = bool(self._known())
        self._trace.guard(self._text if holds else f"not {self._text}")
        return holds

    def __index__(self) -> int:
        return operator.index(fixed(self))

    def __float__(self) -> float:
        return float(fixed(self))

    def __len__(self) -> int:
        return fixed(self._trace.read(len, self))

    def __iter__(self) -> Iterator[Any]:
        return (cast(Any, self)[at] for at in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        return self._trace.derive(f"{self._text}.{name}", operator.attrgetter(name), self)

    def __call__(self, *arguments: Any) -> Any:
        return self._trace.derive(
            self._trace.call_text(self, arguments, {}), operator.call, self, *arguments
        )

    def __neg__(self) -> Any:
        return self._trace.derive(f"-{self._text}", operator.neg, self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other


def _define_operator(name: str, template: str, neutral: int | None = None) -> None:
    """An operand that is `neutral` on the right leaves the other as it is."""
    function = getattr(operator, f"__{name}__")

    def apply_operator(a: Any, b: Any) -> Any:
        a, b = _simplified(a), _simplified(b)
        if (trace := trace_of(a, b)) is None:
            return function(a, b)
        if name in ("add", "mul") and type(a) is int:
            a, b = b, a
        if type(b) is int and b == neutral and (type(a._value) is int or a._value is _UNKNOWN):
            return a
        return trace.derive(template.format(trace.text(a), trace.text(b)), function, a, b)

    setattr(Symbol, f"__{name}__", apply_operator)
    setattr(Symbol, f"__r{name}__", lambda b, a: apply_operator(a, b))


for _definition in (
    *(("add", "{} + {}", 0), ("sub", "{} - {}", 0), ("mul", "{} * {}", 1), ("mod", "{} % {}")),
    *(("floordiv", "{} // {}", 1), ("truediv", "{} / {}"), ("getitem", "{}[{}]")),
    *(("lshift", "{} << {}", 0), ("rshift", "{} >> {}", 0), ("and", "{} & {}"), ("or", "{} | {}")),
    *(("lt", "{} < {}"), ("le", "{} <= {}"), ("gt", "{} > {}"), ("ge", "{} >= {}")),
    *(("eq", "{} == {}"), ("ne", "{} != {}")),
):
    _define_operator(*_definition)


def _simplified(value: Any) -> Any:
    return value._value if type(value) is Symbol and value._is_fixed else value


def _value_of(operand: Any) -> Any:
    if type(operand) is tuple:
        values = tuple(map(_value_of, operand))
        return _UNKNOWN if any(value is _UNKNOWN for value in values) else values
    return operand._value if type(operand) is Symbol else operand


def trace_of(*values: Any) -> Trace | None:
    for value in values:
        if type(value) is Symbol:
            return value._trace
    return None


def fixed(value: Any) -> Any:
    """The plain value. A trace then serves only calls in which it is the same."""
    if type(value) is not Symbol:
        return value
    if not value._is_fixed:
        plain, trace = value._known(), value._trace
        is_unique = plain is None or isinstance(plain, (bool, type))
        written = repr(plain) if plain is None or type(plain) is bool else trace.text(plain)
        trace.guard(f"{value._text} {'is' if is_unique else '=='} {written}")
        value._is_fixed = True
    return value._value


def unguarded(value: Any) -> Any:
    """The plain value, for a check that other guards imply. A trace keeps nothing of it."""
    return value._known() if type(value) is Symbol else value


def pure(function: Function) -> Function:
    """Decorate a function without effects, which a trace calls instead of looking into it."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if trace_of(*arguments) is None:
            return function(*arguments)
        arguments = tuple(map(_simplified, arguments))
        trace = trace_of(*arguments)
        return function(*arguments) if trace is None else trace.read(function, *arguments)

    return cast(Function, call)
