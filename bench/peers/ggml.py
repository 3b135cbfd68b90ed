"""ggml's matrix products and quantizer, called through ctypes."""

from __future__ import annotations

import ctypes
import importlib.util
import sys
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_F32, _WARNING = 0, 3
_CONTEXT_BYTES = 1 << 18
#: ggml turns a graph into a CUDA graph only after it has run unchanged.
_WARM_UP_RUNS = 3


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
    "backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
}


@ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)
def _log_warnings(level: int, text: bytes, user_data: int | None) -> None:
    if level >= _WARNING:
        sys.stderr.write(text.decode(errors="replace"))


class Products(NamedTuple):
    """A ggml graph of matrix products."""

    #: Computes them all, and waits.
    run: Callable[[], None]
    #: Gives a copy of the numbered product's result.
    read: Callable[[int], np.ndarray]


class Backend:
    """The first device of the backend `kind`, "cpu" or "cuda", of the libraries in `folder`."""

    def __init__(self, folder: Path, kind: str) -> None:
        self.base = base = ctypes.CDLL(
            str(min(folder.glob("libggml-base.so*"))), ctypes.RTLD_GLOBAL
        )
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(base, f"ggml_{name}")
            function.restype, function.argtypes = result, arguments
        base.ggml_log_set(_log_warnings, None)
        self.version = base.ggml_version().decode()
        library = ctypes.CDLL(str(min(folder.glob(f"libggml-{kind}.so*"))))
        register = getattr(library, f"ggml_backend_{kind}_reg")
        register.restype = c_void_p
        self._registry = register()
        self._device = base.ggml_backend_reg_dev_get(self._registry, 0)
        self._backend = base.ggml_backend_dev_init(self._device, None)
        self.plain_layout = base.ggml_backend_dev_buffer_type(self._device)

    def new_context(self) -> int:
        return self.base.ggml_init(_InitParams(_CONTEXT_BYTES, None, True))

    def allocate(self, context: int, layout: int, owner: object) -> None:
        """Give the tensors of `context` their memory, which lasts as long as `owner`."""
        buffer = self.base.ggml_backend_alloc_ctx_tensors_from_buft(context, layout)
        if not buffer:
            raise MemoryError("ggml could not allocate a buffer")
        weakref.finalize(owner, self.base.ggml_backend_buffer_free, buffer)
        weakref.finalize(owner, self.base.ggml_free, context)

    def write(self, tensor: int, values: np.ndarray) -> None:
        self.base.ggml_backend_tensor_set(tensor, values.ctypes.data, 0, values.nbytes)

    def supports(self, operation: int) -> bool:
        return self.base.ggml_backend_dev_supports_op(self._device, operation)

    def compute(self, graph: int) -> None:
        if status := self.base.ggml_backend_graph_compute(self._backend, graph):
            raise RuntimeError(f"ggml failed with status {status}")

    def products(
        self, data: np.ndarray, type_id: int, x: np.ndarray, copies: int, length: int
    ) -> Products:
        """`length` products ``x @ W.T``, which rotate over `copies` of the weights."""
        base, (tokens, columns) = self.base, x.shape
        stored, working = self.new_context(), self.new_context()
        layers = [
            base.ggml_new_tensor_2d(stored, type_id, columns, len(data)) for _ in range(copies)
        ]
        inputs = base.ggml_new_tensor_2d(working, _F32, columns, tokens)
        outputs = [base.ggml_mul_mat(working, layers[n % copies], inputs) for n in range(length)]
        graph = base.ggml_new_graph(working)

        def run() -> None:
            self.compute(graph)

        def read(number: int) -> np.ndarray:
            run()
            result = np.empty((tokens, len(data)), np.float32)
            base.ggml_backend_tensor_get(outputs[number], result.ctypes.data, 0, result.nbytes)
            return result

        for context in (stored, working):
            self.allocate(context, self.plain_layout, run)
        for weights in layers:
            self.write(weights, data)
        self.write(inputs, x)
        for output in outputs:
            base.ggml_build_forward_expand(graph, output)
        for _ in range(_WARM_UP_RUNS):
            run()
        return Products(run, read)


class Ggml(Backend):
    """The CPU's backend, with one lasting pool of `threads`."""

    def __init__(self, folder: Path, threads: int) -> None:
        super().__init__(folder, "cpu")
        base, self._threads, self._workers = self.base, threads, ThreadPoolExecutor(threads)

        def extension(name: str, *signature: Any) -> Any:
            symbol = f"ggml_{name}".encode()
            address = base.ggml_backend_reg_get_proc_address(self._registry, symbol)
            return ctypes.CFUNCTYPE(*signature)(address)

        parameters = ctypes.create_string_buffer(4096)  # opaque here, and larger than the C struct
        base.ggml_threadpool_params_init(parameters, threads)
        pool = extension("threadpool_new", c_void_p, c_void_p)(parameters)
        extension("backend_cpu_set_threadpool", None, c_void_p, c_void_p)(self._backend, pool)
        extension("backend_set_n_threads", None, c_void_p, c_int)(self._backend, threads)
        kinds = [self.plain_layout]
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
        base, (tokens, columns) = self.base, x.shape
        stored, working = self.new_context(), self.new_context()
        weights = base.ggml_new_tensor_2d(stored, type_id, columns, len(data))
        inputs = base.ggml_new_tensor_2d(working, _F32, columns, tokens)
        outputs, graph = base.ggml_mul_mat(working, weights, inputs), base.ggml_new_graph(working)

        def run() -> np.ndarray:
            self.compute(graph)
            return result

        self.allocate(stored, self.layouts[layout], run)
        self.allocate(working, self.plain_layout, run)
        if not self.supports(outputs):
            return None
        self.write(weights, data)
        self.write(inputs, x)
        base.ggml_build_forward_expand(graph, outputs)
        pointer = ctypes.cast(base.ggml_get_data(outputs), ctypes.POINTER(ctypes.c_float))
        result = np.ctypeslib.as_array(pointer, (tokens, len(data)))
        return run

    def quantize(
        self, values: np.ndarray, type_id: int, importance: np.ndarray | None = None
    ) -> np.ndarray:
        """The bytes of dense float32 rows. ggml leaves it to its caller to share them out."""
        base, (rows, columns) = self.base, values.shape
        data = np.empty((rows, base.ggml_row_size(type_id, columns)), np.uint8)
        step = -(-rows // self._threads)
        factors = None if importance is None else importance.ctypes.data

        def write(first: int) -> None:
            share = first * columns, min(step, rows - first), columns, factors
            base.ggml_quantize_chunk(type_id, values.ctypes.data, data.ctypes.data, *share)

        list(self._workers.map(write, range(0, rows, step)))
        return data


def _library_folder(folder: Path | None, kind: str) -> Path | None:
    """`folder`, or else the copy that llama-cpp-python compiled for this machine."""
    if folder is None:
        package = importlib.util.find_spec("llama_cpp")
        if package is None or package.origin is None:
            print("No --ggml and no llama-cpp-python, so ggml does not run.", file=sys.stderr)
            return None
        folder = Path(package.origin).with_name("lib")
    if not all(any(folder.glob(f"libggml-{part}.so*")) for part in ("base", "cpu")):
        raise ValueError(f"{folder} lacks libggml-base.so or libggml-cpu.so")
    if not any(folder.glob(f"libggml-{kind}.so*")):
        print(f"{folder} lacks libggml-{kind}.so, so ggml does not run.", file=sys.stderr)
        return None
    return folder.resolve()


def find_ggml(folder: Path | None, threads: int) -> Ggml | None:
    found = _library_folder(folder, "cpu")
    return Ggml(found, threads) if found else None


def find_cuda_ggml(folder: Path | None) -> Backend | None:
    found = _library_folder(folder, "cuda")
    return Backend(found, "cuda") if found else None
