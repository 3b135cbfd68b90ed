import numpy as np
import pytest

import numbakern as nk
from tests.runtime.subprocesses import run_code

LOGITS = np.float32([[0, 9, 1], [9, 0, 1]])


def test_importing_compiles_nothing_and_loads_no_gpu_library():
    printed = run_code("""
        import sys
        from numba.core import event
        with event.install_recorder("numba:compile") as compiles:
            import numbakern
        heavy = ("cupy", "torch", "numba.cuda", "numba_cuda", "cuda.bindings")
        print(len(compiles.buffer), [name for name in heavy if name in sys.modules])
    """)
    assert printed == "0 []"


@pytest.mark.parametrize(
    "breakage", ["sys.modules['cupy'] = None", "os.environ['CUDA_VISIBLE_DEVICES'] = ''"]
)
def test_a_gpu_array_on_a_broken_install_says_what_to_install(breakage):
    printed = run_code(f"""
        import os, sys
        {breakage}
        import numpy as np, numbakern as nk

        class OnGpu:
            __cuda_array_interface__ = dict(shape=(4,), typestr="<f4", data=(64, False), version=3)
            def __array__(self, *args, **kwargs):
                raise AssertionError("it was about to run on the CPU")

        w = nk.QuantizedMatrix(np.zeros((1, 16), np.uint8), "f32")
        for call in (lambda: nk.sample(OnGpu()), lambda: w.to("cuda")):
            try:
                call()
            except nk.CudaUnavailableError as error:
                print(error)
    """)
    assert printed.count('pip install ".[cu13]" or ".[cu12]"') == 2


def test_devices_do_not_mix(cuda):
    with pytest.raises(ValueError, match="top_k is on cpu; expected cuda:0"):
        nk.sample(cuda.array(LOGITS), top_k=np.int32([1, 1]))
    with pytest.raises(ValueError, match="out is on a GPU; expected cpu"):
        nk.sample(LOGITS, out=cuda.xp.zeros(2, np.int32))
    with pytest.raises(ValueError, match="w is on cpu; expected cuda:0"):
        nk.quantized_linear(cuda.array(LOGITS), nk.quantize(LOGITS, "f32"))
    with pytest.raises(ValueError, match="cuda:99"):
        nk.quantize(LOGITS, "f32").to("cuda:99")


def test_a_dlpack_array_runs_where_it_lives(device):
    array = device.array(LOGITS)

    class Foreign:
        __dlpack__, __dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    assert device.numpy(nk.sample(Foreign(), temperature=0)).tolist() == [1, 0]


@pytest.mark.parametrize("versioned", [False, True])
def test_bfloat16_arrives_through_dlpack(versioned):
    torch = pytest.importorskip("torch")
    tensor, out = torch.tensor(LOGITS, dtype=torch.bfloat16), torch.zeros(3, 2).bfloat16()

    class Foreign:
        def __init__(self, tensor):
            self.__dlpack_device__ = tensor.__dlpack_device__
            self.__dlpack__ = tensor.__dlpack__ if versioned else lambda: tensor.__dlpack__()

    found = nk.sampling.top_k_mask_logits(Foreign(tensor.T), 2)
    assert (found.dtype.name, found.tolist()) == ("bfloat16", LOGITS.T.tolist())
    if versioned:  # NumPy takes the older kind of capsule to be read-only
        nk.sampling.top_k_mask_logits(Foreign(tensor.T), 2, out=Foreign(out))
        assert out.tolist() == LOGITS.T.tolist()


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_arrays_of_many_strided_axes(device, dtype):
    values = np.random.default_rng(0).standard_normal((2, 3, 2, 2, 3, 2, 2, 2, 5)).astype(dtype)
    order = (7, 5, 3, 1, 6, 4, 2, 0, 8)
    out = device.array(np.zeros_like(values)).transpose(order)[::-1]
    given = device.array(values).transpose(order)[..., ::-1]
    nk.sampling.top_k_mask_logits(given, 5, out=out)
    expected = values.transpose(order)[..., ::-1]
    np.testing.assert_allclose(device.numpy(out), expected, rtol=1e-7)


def test_a_misaligned_gpu_array(cuda):
    def misaligned():
        memory = cuda.xp.zeros(LOGITS.nbytes + 1, np.uint8)
        return cuda.xp.ndarray(LOGITS.shape, np.float32, memory.data + 1)

    given, out = misaligned(), misaligned()
    given.set(LOGITS)
    assert nk.sampling.top_k_mask_logits(given, 3, out=out).tolist() == LOGITS.tolist()


def test_a_cuda_array_interface_runs_on_the_gpu(cuda):
    array = cuda.array(LOGITS)

    class Foreign:
        __cuda_array_interface__ = array.__cuda_array_interface__

    assert cuda.numpy(nk.sample(Foreign(), temperature=0)).tolist() == [1, 0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torch_in_gives_torch_out(device, dtype):
    torch = pytest.importorskip("torch")
    if device.name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    x = torch.tensor(
        LOGITS.T.copy(), dtype=getattr(torch, dtype), device=device.name, requires_grad=True
    ).T
    w = nk.quantize(x, "f16")
    cache = nk.EmbeddingCache([nk.EmbeddingTable.from_float(x, "fp16")], device=device.name)
    tokens = nk.sample(x, temperature=0)
    for found, kind, expected in (
        (tokens, torch.int32, [1, 0]),
        (nk.quantized_linear(x, w), x.dtype, [[82, 1], [1, 82]]),
        (nk.dequantize(w, tokens, dtype=x.dtype), x.dtype, [[9, 0, 1], [0, 9, 1]]),
        (cache.lookup(tokens, [0, 2]), torch.float32, [[9, 9, 2]]),
    ):
        assert (found.device, found.dtype, found.tolist()) == (x.device, kind, expected)


def test_read_only_misaligned_and_swapped_arrays():
    misaligned = np.frombuffer(b"\0" + LOGITS.tobytes(), np.float32, offset=1).reshape(2, 3)
    for logits in (misaligned, LOGITS.astype(">f4"), np.broadcast_to(LOGITS, (2, 3))):
        assert nk.sample(logits, temperature=0).tolist() == [1, 0]
    with pytest.raises(ValueError, match="out is read-only"):
        nk.sample(LOGITS, out=np.frombuffer(bytes(8), np.int32))


def test_out_may_be_an_input(device):
    indices = device.array(np.arange(5000) % 2, np.int32)
    expected = (1 - indices[::-1]).tolist()
    assert (
        nk.sample(device.array(LOGITS), temperature=0, indices=indices[::-1], out=indices).tolist()
        == expected
    )
