"""What a kernel is on either device: a function whose annotations are its signature."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from numba import config, types

from numbakern.runtime.jit import disk_cache


def _numba_type(annotation: Any) -> Any:
    """A scalar or pointer type as it is; a `NamedTuple` class by its fields' annotations."""
    if isinstance(annotation, types.Type):
        return annotation
    fields = [_numba_type(field) for field in inspect.get_annotations(annotation).values()]
    return types.BaseTuple.from_types(fields, annotation)


def _fields(kinds: Iterable[Any]) -> Iterator[Any]:
    for kind in kinds:
        yield from _fields(kind) if isinstance(kind, types.BaseTuple) else [kind]


class Kernel:
    """A function that is compiled when first needed, and then kept on disk.

    Its module must not postpone annotations, because they are read as Numba types.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = f"{function.__module__}.{function.__name__}"
        self.parameters = tuple(
            _numba_type(parameter.annotation)
            for parameter in inspect.signature(function).parameters.values()
        )
        #: The parameters with tuples flattened. A launch passes an eight-byte word for each.
        self.fields = tuple(_fields(self.parameters))

    def _stored_code(self, target: str, build: Callable[[], bytes]) -> bytes:
        if config.DISABLE_JIT:
            raise RuntimeError(
                "NUMBA_DISABLE_JIT is set; expected it to be unset or 0, since numbakern's "
                "kernels use pointers and vectors that Python cannot run"
            )
        # The cache knows only this package's sources.
        is_ours = self.name.startswith("numbakern.")
        return disk_cache.load_or_build(self.name, target, build) if is_ours else build()


SomeKernel = TypeVar("SomeKernel", bound=Kernel)


class Variants(Generic[SomeKernel]):
    """The fixed set of kernels that one factory makes. Call it to get one; iterate for all."""

    def __init__(self, factory: Callable[..., SomeKernel], choices: Iterable[Any]) -> None:
        self._factory, self._choices = factory, list(choices)
        self._get = functools.cache(self._make)

    def _make(self, *choice: Any) -> SomeKernel:
        kernel = self._factory(*choice)
        kernel.name += "".join(f"-{value}" for value in choice)
        return kernel

    def __call__(self, *choice: Any) -> SomeKernel:
        return self._get(*choice)

    def __iter__(self) -> Iterator[SomeKernel]:
        return itertools.starmap(self._get, self._choices)


def variants_from(
    choices: Iterable[Iterable[Any]],
) -> Callable[[Callable[..., SomeKernel]], Variants[SomeKernel]]:
    """Decorate a kernel factory with every list of arguments that it takes.

    ``str`` of an argument goes into the kernel's name on disk, so it must identify the argument.
    """
    return lambda factory: Variants(factory, choices)


def variants(*axes: Iterable[Any]) -> Callable[[Callable[..., SomeKernel]], Variants[SomeKernel]]:
    """`variants_from`, for every combination of the values that each argument takes."""
    return variants_from(itertools.product(*axes))
