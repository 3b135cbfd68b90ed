"""ggml's CPU matrix product and quantizer, called through ctypes."""

from __future__ import annotations

import ctypes
import importlib.util
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

_F32, _WARNING = 0, 3
_CONTEXT_BYTES = 1 << 18


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


#: Each function's result, then its arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "version": (c_char_p,),
    "log_set": (None, c_void_p, c_void_p),
    "init": (c_void_p, _InitParams),
    "free": (None, c_void_p),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "get_data": (c_void_p, c_void_p),
    "row_size": (c_size_t, c_int, c_int64),
    "quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p),
    "threadpool_params_init": (None, c_void_p, c_int),
    "backend_reg_dev_get": (c_void_p, c_void_p, c_size_t),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_dev_init": (c_void_p, c_void_p, c_void_p),
    "backend_dev_buffer_type": (c_void_p, c_void_p),
    "backend_dev_supports_op": (c_bool, c_void_p, c_void_p),
    "backend_buft_name": (c_char_p, c_void_p),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "backend_buffer_free": (None, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
}


@ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)
def _log_warnings(level: int, text: bytes, user_data: int | None) -> None:
    if level >= _WARNING:
        sys.stderr.write(text.decode(errors="replace"))


class Ggml:
    """The libraries in `folder`, with one lasting pool of `threads`."""

    def __init__(self, folder: Path, threads: int) -> None:
        self._base = base = ctypes.CDLL(
            str(min(folder.glob("libggml-base.so*"))), ctypes.RTLD_GLOBAL
        )
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(base, f"ggml_{name}")
            function.restype, function.argtypes = result, arguments
        base.ggml_log_set(_log_warnings, None)
        self._threads, self._workers = threads, ThreadPoolExecutor(threads)
        self.version = base.ggml_version().decode()
        cpu = ctypes.CDLL(str(min(folder.glob("libggml-cpu.so*"))))
        cpu.ggml_backend_cpu_reg.restype = c_void_p
        registry = cpu.ggml_backend_cpu_reg()

        def extension(name: str, *signature: Any) -> Any:
            address = base.ggml_backend_reg_get_proc_address(registry, f"ggml_{name}".encode())
            return ctypes.CFUNCTYPE(*signature)(address)

        self._device = base.ggml_backend_reg_dev_get(registry, 0)
        self._backend = base.ggml_backend_dev_init(self._device, None)
        parameters = ctypes.create_string_buffer(4096)  # opaque here, and larger than the C struct
        base.ggml_threadpool_params_init(parameters, threads)
        pool = extension("threadpool_new", c_void_p, c_void_p)(parameters)
        extension("backend_cpu_set_threadpool", None, c_void_p, c_void_p)(self._backend, pool)
        extension("backend_set_n_threads", None, c_void_p, c_int)(self._backend, threads)
        kinds = [base.ggml_backend_dev_buffer_type(self._device)]
        extras = extension("backend_dev_get_extra_bufts", ctypes.POINTER(c_void_p), c_void_p)(
            self._device
        )
        while kind := extras[len(kinds) - 1]:
            kinds.append(kind)
        named = {base.ggml_backend_buft_name(kind).decode(): kind for kind in kinds}
        #: Weight layouts by name. AMX is left out, because some virtual machines trap on it.
        self.layouts = {name: kind for name, kind in named.items() if name != "AMX"}

    def product(self, data: np.ndarray, type_id: int, x: np.ndarray, layout: str) -> Any:
        """A call that gives ``x @ W.T``, or None if `layout` has no kernel for this matrix."""
        base, (tokens, columns) = self._base, x.shape
        stored, working = (
            base.ggml_init(_InitParams(_CONTEXT_BYTES, None, True)) for _ in range(2)
        )
        weights = base.ggml_new_tensor_2d(stored, type_id, columns, len(data))
        inputs = base.ggml_new_tensor_2d(working, _F32, columns, tokens)
        outputs, graph = base.ggml_mul_mat(working, weights, inputs), base.ggml_new_graph(working)

        def run() -> np.ndarray:
            if status := base.ggml_backend_graph_compute(self._backend, graph):
                raise RuntimeError(f"ggml failed with status {status}")
            return result

        for context, name in ((stored, layout), (working, "CPU")):
            buffer = base.ggml_backend_alloc_ctx_tensors_from_buft(context, self.layouts[name])
            if not buffer:
                raise MemoryError("ggml could not allocate a buffer")
            weakref.finalize(run, base.ggml_backend_buffer_free, buffer)
            weakref.finalize(run, base.ggml_free, context)
        if not base.ggml_backend_dev_supports_op(self._device, outputs):
            return None
        base.ggml_backend_tensor_set(weights, data.ctypes.data, 0, data.nbytes)
        base.ggml_backend_tensor_set(inputs, x.ctypes.data, 0, x.nbytes)
        base.ggml_build_forward_expand(graph, outputs)
        pointer = ctypes.cast(base.ggml_get_data(outputs), ctypes.POINTER(ctypes.c_float))
        result = np.ctypeslib.as_array(pointer, (tokens, len(data)))
        return run

    def quantize(self, values: np.ndarray, type_id: int) -> np.ndarray:
        """The bytes of dense float32 rows. ggml leaves it to its caller to share them out."""
        base, (rows, columns) = self._base, values.shape
        data = np.empty((rows, base.ggml_row_size(type_id, columns)), np.uint8)
        step = -(-rows // self._threads)

        def write(first: int) -> None:
            share = first * columns, min(step, rows - first), columns
            base.ggml_quantize_chunk(type_id, values.ctypes.data, data.ctypes.data, *share, None)

        list(self._workers.map(write, range(0, rows, step)))
        return data


def find_ggml(folder: Path | None, threads: int) -> Ggml | None:
    """ggml from `folder`, or else the copy that llama-cpp-python compiled for this machine."""
    if folder is None:
        package = importlib.util.find_spec("llama_cpp")
        if package is None or package.origin is None:
            print(
                "No --ggml and no llama-cpp-python, so ggml is no peer in this run.",
                file=sys.stderr,
            )
            return None
        folder = Path(package.origin).with_name("lib")
    if not all(any(folder.glob(f"libggml-{part}.so*")) for part in ("base", "cpu")):
        raise SystemExit(f"{folder} lacks libggml-base.so or libggml-cpu.so")
    return Ggml(folder.resolve(), threads)
