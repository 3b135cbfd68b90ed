"""Ways to list a family's calls."""

import functools
import inspect


def from_module(module, values):
    for name in module.__all__:
        function = getattr(module, name)
        if inspect.isfunction(function) and name != "pinned_empty":
            parameters = inspect.signature(function).parameters
            yield name, function, {key: values[key] for key in parameters if key in values}


def then(make, finish):
    """`make`, with its result turned into arrays."""
    return functools.wraps(make)(lambda *args, **given: finish(make(*args, **given)))
