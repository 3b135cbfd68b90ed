"""Every main loop and schedule of the GPU's GEMM. Left alone, small tests would reach few."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import numbakern as nk
from numbakern.linear.gemm import cuda as gemm
from numbakern.linear.gemm import cuda_configs as configs
from numbakern.linear.gemm import cuda_schedule as scheduling
from numbakern.runtime import lang as nl
from numbakern.runtime.host.dispatch import context_on
from numbakern.runtime.host.tracing import pure
from tests.linear import reference
from tests.linear.reference import random_weights, relative_error

OPERANDS = list(dict.fromkeys(operands for operands, _ in configs.VARIANTS))
DTYPES = {nl.FLOAT16_CODE: np.float16, nl.BFLOAT16_CODE: ml_dtypes.bfloat16}


class Gpu(NamedTuple):
    features: tuple[int, int]
    shared_bytes: int
    multiprocessors: int


#: A T4, an A100, an RTX 4090, an H100 and an RTX 5090.
GPUS = [
    Gpu((7, 5), 64 << 10, 40),
    Gpu((8, 0), 163 << 10, 108),
    Gpu((8, 9), 99 << 10, 128),
    Gpu((9, 0), 227 << 10, 132),
    Gpu((12, 0), 99 << 10, 170),
]


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: str(gpu.features))
def test_every_product_has_a_launch_that_fits(gpu):
    for operands in OPERANDS:
        for rows, tokens in ((8, 8), (4096, 40), (5120, 2048), (128_256, 100_000)):
            launch = scheduling.choose_launch(gpu, *operands, rows, 64, tokens)
            assert launch.shared_bytes < gpu.shared_bytes
            assert 0 < launch.blocks <= gpu.multiprocessors and min(launch.stages[:2]) >= 2
            assert launch.schedule.token_tiles * launch.schedule.tile_tokens >= tokens
            config, width = scheduling.choose_for_segments(gpu, operands, tokens, tokens)
            assert width in config.widths and configs.suits(operands, config, gpu.features) == (
                operands.code != nl.BFLOAT16_CODE or gpu.features >= (8, 0)
            )


def launch_on(gpu, operands, number, width, rows, units, tokens):
    """Four teams. They take four panels whole, if there are that many, and split the others."""
    config, tiles = operands.configs(gpu.features)[number], nl.ceil_div(tokens, width)
    if not (fitted := configs.fit_stages(operands, config, width, gpu.shared_bytes)):
        return None
    panels, k_tiles = nl.ceil_div(rows, config.panel_rows), operands.k_tiles(config, units)
    rest = panels % 4
    share = nl.ceil_div(rest * k_tiles, 4)
    assert 0 < share < k_tiles
    schedule = scheduling.Schedule(panels, tiles, width, k_tiles, panels - rest, share)
    return scheduling.Launch(number, 4 * tiles, fitted[1], fitted[0], schedule)


@pytest.mark.parametrize("operands", OPERANDS, ids=str)
def test_every_main_loop_with_whole_and_split_tiles(cuda, monkeypatch, operands):
    gpu, (format_, code), rng = context_on("cuda").gpu, operands, np.random.default_rng(0)
    if not configs.suits(operands, operands.configs(gpu.features)[0], gpu.features):
        pytest.skip("this GPU does not multiply bfloat16")
    qtype, rows = format_.name, 700  # six panels, or three of 256 rows
    columns = 7 * 256 + (format_.block_weights if format_.codes else 21)
    data, bias = random_weights(qtype, rows, columns, rng), rng.random(rows, np.float32)
    dtype = np.float32 if format_.codes else DTYPES.get(code, np.float32)
    x = rng.standard_normal((2 * 256, columns), np.float32).astype(dtype)
    expected = reference.product(x, data, qtype) + bias
    bound = 1e-5 if code == nl.FLOAT32_CODE else 3e-3 if code == nl.BFLOAT16_CODE else 6e-4
    w, units = nk.QuantizedMatrix(cuda.array(data), qtype), -(-columns // format_.unit_weights)
    x, bias, ran = cuda.array(x), cuda.array(bias), 0
    for number, config in enumerate(operands.configs(gpu.features)):
        for width in config.widths:
            tokens = 2 * width - 3
            if launch := launch_on(gpu, operands, number, width, rows, units, tokens):
                monkeypatch.setattr(gemm, "choose_launch", pure(lambda *_, chosen=launch: chosen))
                w._plans.clear()
                found = nk.quantized_linear(x[:tokens], w, bias, precise=code == nl.FLOAT32_CODE)
                assert relative_error(cuda.numpy(found), expected[:tokens]) < bound, (config, width)
                ran += 1
    assert ran


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("rows", [33, 34])
def test_misaligned_inputs_and_results(cuda, dtype, rows):
    rng = np.random.default_rng(0)
    w = nk.QuantizedMatrix(cuda.array(random_weights("q8_0", rows, 96, rng)), "q8_0")
    x = cuda.array(rng.standard_normal(1 + 5 * 96), dtype)[1:].reshape(5, 96)
    whole = cuda.array(np.full(2 + 5 * rows, 7), dtype)
    nk.quantized_linear(x, w, out=whole[1:-1].reshape(5, rows))
    expected = cuda.numpy(nk.quantized_linear(x.copy(), w)).ravel()
    assert cuda.numpy(whole).tolist() == [7, *expected.tolist(), 7]


@pytest.mark.parametrize("tokens", [2, 40])
def test_bfloat16_activations_beyond_the_range_of_halves_on_a_long_row(cuda, tokens):
    """The row is longer than a thread block holds, and its largest value comes last."""
    rng, columns = np.random.default_rng(0), 40_000
    data, x = random_weights("q4_0", 24, columns, rng), rng.standard_normal((tokens, columns))
    x[:, -1] = 300
    x = (x * 2.0**100).astype(ml_dtypes.bfloat16)
    found = nk.quantized_linear(cuda.array(x), nk.QuantizedMatrix(cuda.array(data), "q4_0"))
    assert relative_error(cuda.numpy(found), reference.product(x, data, "q4_0")) < 3e-3


def test_split_products_on_several_streams_give_the_same_bits(cuda):
    rng = np.random.default_rng(0)
    w = nk.QuantizedMatrix(cuda.array(random_weights("q4_k", 1024, 8192, rng)), "q4_k")
    batches = [cuda.array(rng.standard_normal((n, 8192), np.float32)) for n in (3, 16, 40, 300)]
    expected, found = [nk.quantized_linear(x, w).get() for x in batches], []
    streams = [cuda.own_stream() for _ in batches]
    for _ in range(5):
        for stream, x in zip(streams, batches, strict=True):
            with stream:
                found.append(nk.quantized_linear(x, w))
    cuda.xp.cuda.Device().synchronize()
    for at, result in enumerate(found):
        np.testing.assert_array_equal(result.get(), expected[at % len(batches)])
