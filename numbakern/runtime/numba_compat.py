"""Every use of the internals of Numba and numba-cuda.

The *shortcuts* only shorten compiling. They are off for a release that has not been tested.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from numba import types
from numba.core import cgutils, codegen, compiler, imputils, serialize
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.types.functions import BaseFunction

__all__ = ["cgutils", "global_compiler_lock"]

#: The releases of each package on which the shortcuts have been tested.
TESTED = {"numba": "0.68.", "numba_cuda": "0.30."}
#: Kernels use no arrays, generators, inner functions, `with` or `raise`, which these passes serve.
IDLE_PASSES = {
    "LiteralPropagation",
    "Rewrite dynamic raises",
    "find_literally",
    "inline_closure_likes",
    "inline_inlinables",
    "inline_overloads",
    "literal_unroll",
    "make_function_op_code_to_jit_function",
    "nopython_rewrites",
    "rewrite_semantic_constants",
    "with_lifting",
}
#: Kernels have no reference-counted values, and nothing calls a device function from outside.
KERNEL_OPTIONS = {"error_model": "numpy", "fastmath": False, "_nrt": False}


def is_tested(package: str) -> bool:
    return importlib.import_module(package).__version__.startswith(TESTED[package])


def cpu_features() -> str:
    """What Numba compiles for, which its settings can make less than what the processor has."""
    chosen = numba.config.CPU_FEATURES
    return codegen.get_host_cpu_features() if chosen is None else chosen


def is_cuda_context(typing_context: Any) -> bool:
    return type(typing_context).__module__.startswith("numba.cuda")


def lower_iternext(advance: Callable[..., None], *lowering: Any) -> Any:
    """Lower ``next`` by ``advance(*lowering, result)``, for values that are not counted."""
    return imputils.iternext_impl(imputils.RefType.UNTRACKED)(advance)(*lowering)


def call_compiled(
    context: Any, builder: Any, address: Any, kinds: Sequence[Any], values: Sequence[Any]
) -> None:
    """Emit a call, in Numba's own convention, to the function at the integer `address`."""
    signature = context.call_conv.get_function_type(types.none, kinds)
    function = builder.inttoptr(address, signature.as_pointer())
    context.call_conv.call_function(builder, function, types.none, kinds, values)


def _compiler_with(library: type) -> type:
    class Compiler(compiler.Compiler):
        def __init__(self, typing: Any, target: Any, _: Any, *others: Any) -> None:
            super().__init__(typing, target, library(target.codegen(), library.__name__), *others)

    return Compiler


class _SelfContained(codegen.JITCodeLibrary):
    """Exports none of the functions that it calls.

    Numba tells a factory's functions apart by a counter, which starts anew in each process. Code
    that two processes stored could export one name for two bodies, and both would call the first.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.enable_object_caching()

    def _optimize_final_module(self) -> None:
        super()._optimize_final_module()
        for function in self._final_module.functions:
            if function.linkage == llvm.Linkage.linkonce_odr:
                function.linkage = llvm.Linkage.internal


#: For a function that is to be `serialized`.
STORED_OPTIONS = {**KERNEL_OPTIONS, "pipeline_class": _compiler_with(_SelfContained)}


def serialized(dispatcher: Any) -> bytes:
    """A function's one overload, in the form that Numba's own cache would store."""
    (compiled,) = dispatcher.overloads.values()
    if compiled.library.has_dynamic_globals:
        raise RuntimeError(f"{dispatcher} holds addresses that no other process could use")
    return serialize.dumps(compiled._reduce())


class Loaded:
    """Serialized code in this process. It has only the wrappers that it was compiled with."""

    def __init__(self, code: bytes) -> None:
        with global_compiler_lock:
            rtsys.initialize(cpu_target.target_context)
            compiled = compiler.CompileResult._rebuild(
                cpu_target.target_context, *pickle.loads(code)
            )
            find, names = compiled.library.get_pointer_to_function, compiled.fndesc
            #: Addresses to call in Numba's convention, and in C's.
            self.address: int = find(names.llvm_func_name)
            self.c_address: int = find(names.llvm_cfunc_wrapper_name)
        self.from_python: Callable[..., Any] = compiled.entry_point


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@functools.cache
def import_numba_cuda() -> Any:
    """Its registries name `np.row_stack`, which NumPy 2.5 removed."""
    with contextlib.ExitStack() as stack:
        if not hasattr(np, "row_stack"):
            vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
            stack.callback(vars(np).pop, "row_stack")
        import numba_cuda  # noqa: F401  (without it, the next line finds Numba's retired target)
        from numba import cuda
        from numba.cuda.descriptor import cuda_target

        cuda.cudadrv.nvvm.NVVM()
        cuda_target.target_context.refresh()
    return cuda


def targeting(capability: tuple[int, int]) -> contextlib.AbstractContextManager[None]:
    """Device functions are compiled for the current GPU, whatever their kernel is compiled for."""
    device = SimpleNamespace(compute_capability=capability)
    return _replaced(import_numba_cuda().dispatcher, "get_current_device", lambda: device)


def device_function_options() -> dict[str, Any]:
    """For the CPU. A shortcut: Numba would also turn each into machine code that nothing runs."""
    options = {**KERNEL_OPTIONS, "no_cfunc_wrapper": True}
    return {**options, "pipeline_class": _inlining_compiler()} if is_tested("numba") else options


@functools.cache
def _inlining_compiler() -> Any:
    class OnlyForLinking(codegen.JITCodeLibrary):
        def _optimize_functions(self, module: Any) -> None:
            """Numba builds a list of passes for each function, even one that is only declared."""
            module.data_layout = self._codegen._data_layout
            defined = [function for function in module.functions if not function.is_declaration]
            super()._optimize_functions(SimpleNamespace(functions=defined))

        def _finalize_final_module(self) -> None:
            self._finalized = True
            self._codegen = SimpleNamespace(set_env=lambda *_: None)  # there is no code to give one

        def get_pointer_to_function(self, name: str) -> int:
            self._ensure_finalized()
            return 0

    return _compiler_with(OnlyForLinking)


def _calls_typed_once() -> contextlib.AbstractContextManager[None]:
    """Numba tries every overload of a function anew for each call, in each round of inference."""
    type_call = BaseFunction.get_call_type
    known: dict[Any, tuple[Any, Any, Any]] = {}

    def type_call_once(function: Any, context: Any, args: Any, keywords: Any) -> Any:
        # Hashing a function is slow. Its entry keeps it alive, so that its id stays its own.
        key = id(function), context, tuple(args), tuple(dict(keywords).items())
        _, signature, implementation = known.get(key, (None, None, None))
        # Lowering asks the function for its latest choice, which another call may have replaced.
        if signature is None or function.get_impl_key(signature) != implementation:
            signature = type_call(function, context, args, keywords)
            known[key] = function, signature, function.get_impl_key(signature)
        return signature

    return _replaced(BaseFunction, "get_call_type", type_call_once)


def _is_ours(function_id: Any) -> bool:
    """Numba's own functions keep every pass: it reuses them for the program's other code."""
    return function_id.modname.startswith("numbakern.")


@contextlib.contextmanager
def shortcuts(for_cuda: bool) -> Iterator[None]:
    """Hold the compiler, and spare it repeated typing, idle passes and variables' lifetimes."""
    if not (is_tested("numba") and (not for_cuda or is_tested("numba_cuda"))):
        with global_compiler_lock:
            yield
        return
    core = "numba.cuda.core" if for_cuda else "numba.core"
    manager_type = importlib.import_module(f"{core}.compiler_machinery").PassManager
    postproc = importlib.import_module(f"{core}.postproc")

    def run_unless_idle(manager: Any, index: int, step: Any, state: Any) -> None:
        if not (step.name() in IDLE_PASSES and _is_ours(state.func_id)):
            run_pass(manager, index, step, state)

    def leave_lifetimes_out(processor: Any, *args: Any, **keywords: Any) -> None:
        code = processor.func_ir
        if not _is_ours(code.func_id):
            return post_process(processor, *args, **keywords)
        code.blocks = postproc.transforms.canonicalize_cfg(code.blocks)
        code.variable_lifetime, code.generator_info = postproc.VariableLifetime(code.blocks), None

    with global_compiler_lock:
        run_pass, post_process = manager_type._runPass, postproc.PostProcessor.run
        with (
            _calls_typed_once(),
            _replaced(manager_type, "_runPass", run_unless_idle),
            _replaced(postproc.PostProcessor, "run", leave_lifetimes_out),
        ):
            yield
