"""Call plans: the one quick path from a public function to its kernels.

A function is written as ordinary Python that checks its arguments and launches kernels. When calls
of one kind recur, it is traced into a *plan*: a short generated function with nothing left but the
guards, the arithmetic on sizes and addresses, and one call into compiled code for all the launches.
Batch sizes and scalar settings stay variables. A call that no plan accepts, such as one with bad
input, runs the ordinary Python.

Two kinds of call go to a torch operator instead, where `numbakern.torch_ops` has one: those that
`torch.compile` is tracing, and those that need a gradient. Only such a call imports that package.
"""

from __future__ import annotations

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable
from types import CodeType
from typing import Any, cast

import numpy as np

from numbakern.runtime.host import autograd, dynamo
from numbakern.runtime.host.tracing import Function, Symbol, Trace, UntraceableError, fixed

_MISSED = object()
_MOST_PLANS = 32
_PLAN_GLOBALS: dict[str, Any] = {}


class Plans(list[Callable[..., Any]]):
    """One function's plans, newest first."""

    misses = 0

    def is_due(self) -> bool:
        """Tracing takes as long as some thirty calls, so it gets rarer if kinds keep changing."""
        self.misses += 1
        if self.misses < 2 + len(self) ** 2 // 4:
            return False
        self.misses = 0
        return True


def new_plans() -> defaultdict[str, Plans]:
    """The `_plans` attribute of an object that owns plans."""
    return defaultdict(Plans)


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<numbakern call plan>", "exec")


def _define(name: str, parameters: str, body: list[str], scope: dict[str, Any]) -> Any:
    defined: dict[str, Any] = {}
    exec(_compiled("\n    ".join([f"def {name}({parameters}):", *body])), scope, defined)
    return defined[name]


def _symbol_for(trace: Trace, name: str, value: Any) -> Any:
    """Choices and dtypes are constants of a plan."""
    symbol, kind = Symbol(trace, name, value), type(value)
    if value is None or isinstance(value, (bool, type)):
        return fixed(symbol)
    trace.guard(f"type({name}) is {trace.text(kind)}")
    is_dtype = isinstance(value, np.dtype) or kind.__name__ == "dtype"
    return fixed(symbol) if is_dtype or kind is str else symbol


def _call_unplanned(function: Any, owner: str, /, **given: Any) -> Any:
    """A plan never serves tensors that autograd follows, so they all arrive here."""
    if owner and autograd.follows_any(given.values()):
        from numbakern.torch_ops import operator_for

        if operator := operator_for(function.__qualname__, given):
            return operator(**given)
    return function(**given)


def make_plan(function: Any, owner: str, given: dict[str, Any]) -> Callable[..., Any]:
    trace = Trace()
    symbols = {
        name: value if name == owner else _symbol_for(trace, name, value)
        for name, value in given.items()
    }
    try:
        if not any(type(value) is Symbol for value in symbols.values()):
            raise UntraceableError  # nothing would tell the function that it is being traced
        result = trace.text(function(**symbols))
    except UntraceableError:
        trace.drop_effects()
        unplanned = functools.partial(_call_unplanned, function, owner)
        result = f"{trace.text(unplanned)}({', '.join(f'{name}={name}' for name in given)})"
    finally:
        trace.close()
    body = trace.source(result, on_miss=trace.text(_MISSED))
    # Plans of one source share their code, which Python can specialize for only one set of globals.
    plan = _define("plan", ", ".join([*given, *trace.constants]), body, _PLAN_GLOBALS)
    plan.__defaults__ = tuple(trace.constants.values())
    return plan


def _on_miss(function: Any, owner: str, plans: Plans, given: dict[str, Any]) -> Any:
    if plans.is_due():
        try:
            plan = make_plan(function, owner, given)
        except Exception:
            plan = None  # the ordinary call raises it, with real values in the message
        if plan:
            plans[:] = [plan, *plans[: _MOST_PLANS - 1]]
            if (result := plan(*given.values())) is not _MISSED:
                return result
    return _call_unplanned(function, owner, **given)


def planned(function: Function, owner: str = "") -> Function:
    """Decorate a public function. It must get its context from its own arguments."""
    parameters = inspect.signature(function).parameters
    # The same signature spares packing keywords, which would take as long as a plan's guards.
    bare = [p.replace(default=p.empty, annotation=p.empty) for p in parameters.values()]
    given = "{" + ", ".join(f"{name!r}: {name}" for name in parameters) + "}"
    keywords = ", ".join(f"{name}={name}" for name in parameters)
    body = [
        # torch.compile must not look inside, where it would take addresses for constants.
        "if dynamo.is_loaded() and dynamo.is_tracing():",
        "    from numbakern.torch_ops import operator_for",
        f"    operator = operator_for({function.__qualname__!r}, {given})",
        "    if operator is None: operator = dynamo.between_graphs(itself)",
        f"    return operator({keywords})",
        f"try: plans = {f'{owner}._plans[key]' if owner else 'shared'}",
        "except AttributeError: plans = Plans()",
        "for plan in plans:",
        f"    result = plan({', '.join(parameters)})",
        "    if result is not MISSED: return result",
        f"return on_miss(plans, {given})",
    ]
    scope = {"key": function.__name__, "shared": Plans(), "Plans": Plans, "MISSED": _MISSED}
    scope |= {"on_miss": functools.partial(_on_miss, function, owner), "dynamo": dynamo}
    call = _define(function.__name__, str(inspect.Signature(bare))[1:-1], body, scope)
    scope["itself"] = call
    call.__defaults__, call.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return cast(Function, functools.update_wrapper(call, function))


def planned_for(owner: str) -> Callable[[Function], Function]:
    """`planned`, where the argument `owner` keeps the plans, in which it is a constant."""
    return lambda function: planned(function, owner)
