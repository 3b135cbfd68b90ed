"""`QuantizedLinear` and `QuantizedEmbedding`, and their stored format."""

import copy
import io
import pickle
from pathlib import Path

import gguf
import numpy as np
import pytest

import numbakern as nk
from tests.runtime.subprocesses import run_code

torch = pytest.importorskip("torch")

import numbakern.torch as nkt  # noqa: E402
from numbakern.torch.weight import QuantizedWeight  # noqa: E402
from tests.torch.compiling import compiled  # noqa: E402

nn = torch.nn


def tied_pair(device="cpu", seed=0, qtype="q8_0"):
    torch.manual_seed(seed)
    embedding = nkt.QuantizedEmbedding.from_float(nn.Embedding(40, 64, device=device), qtype)
    head = nkt.QuantizedLinear(embedding.weight, torch.randn(40, device=device))
    return nn.Sequential(embedding, head)


def results(model):
    return model(torch.tensor([[3, 39, 0]], device=model[0].weight.device)).detach().cpu()


def test_layers_compute_what_their_float_layers_do(device):
    torch.manual_seed(0)
    floats = nn.Sequential(nn.Embedding(40, 64), nn.Linear(64, 24)).to(device.name)
    embedding = nkt.QuantizedEmbedding.from_float(floats[0], "q8_0")
    model = nn.Sequential(embedding, nkt.QuantizedLinear.from_float(floats[1], "q8_0"))
    torch.testing.assert_close(results(model), results(floats), atol=0.03, rtol=0)
    assert model[1].bias is not floats[1].bias and model[1].weight.shape == (24, 64)
    assert "in_features=64, out_features=24, bias=True, qtype=q8_0" in repr(model)


def test_a_matrix_and_bias_of_numpy():
    w = nk.quantize(np.eye(32), "q8_0")
    y = nkt.QuantizedLinear(w, np.arange(32.0))(torch.ones(32))
    torch.testing.assert_close(y, torch.arange(1.0, 33), atol=1e-3, rtol=0)
    rows = nkt.QuantizedEmbedding(w, dtype=torch.bfloat16)(torch.tensor([1]))
    assert rows.dtype == torch.bfloat16 and rows[0, :3].tolist() == [0, 1, 0]


def test_to_changes_the_dtype_and_device_and_keeps_ties(device):
    model = tied_pair()
    expected, data = results(model), model.state_dict()["0.weight"]
    model.to(device.name, torch.bfloat16)
    assert model[0].weight is model[1].weight and model[1].weight.device.type == device.name
    assert model[1].weight.dtype == results(model).dtype == torch.bfloat16
    torch.testing.assert_close(results(model).float(), expected, atol=0.5, rtol=0.02)
    assert results(model.cpu().float()).dtype == torch.float32
    assert torch.equal(model.state_dict()["1.weight"], data)


def saved_and_loaded(value, **settings):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **settings)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: saved_and_loaded(model, weights_only=False),
    ],
    ids=["deepcopy", "pickle", "torch.save"],
)
def test_a_copy_is_equal_and_independent(device, duplicate):
    model, other = tied_pair(device.name), tied_pair(device.name, seed=1)
    expected, twin = results(model), duplicate(model)
    assert torch.equal(results(twin), expected) and twin[0].weight is twin[1].weight
    twin.load_state_dict(other.state_dict())
    assert torch.equal(results(twin), results(other)) and torch.equal(results(model), expected)


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_is_plain_tensors_that_restore_the_weights(device, assign):
    safetensors = pytest.importorskip("safetensors.torch")
    model, other = tied_pair(device.name), tied_pair(device.name, seed=1, qtype="f16")
    state = safetensors.load(safetensors.save(saved_and_loaded(model.state_dict())))
    assert {type(tensor) for tensor in model.state_dict().values()} == {torch.Tensor}
    other.load_state_dict({key: t.to(device.name) for key, t in state.items()}, assign=assign)
    state["0.weight"].zero_(), state["1.weight"].zero_()
    assert torch.equal(results(other), results(model)) and other[0].weight is other[1].weight


def test_the_kept_file_of_version_1_loads_and_is_written_again():
    safetensors = pytest.importorskip("safetensors.torch")
    kept = safetensors.load_file(Path(__file__).with_name("state-dict-1.safetensors"))
    model = tied_pair(seed=1, qtype="f16")
    model.load_state_dict(kept)
    assert kept["0.weight_format"].tolist() == [1, gguf.GGMLQuantizationType.Q8_0]
    expected = gguf.dequantize(kept["0.weight"].numpy(), gguf.GGMLQuantizationType.Q8_0)
    assert np.array_equal(model[0](torch.arange(40)), expected)
    torch.testing.assert_close(dict(model.state_dict()), kept, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight_format": torch.tensor([2, 8])}, "expected version 1"),
        ({"weight_format": torch.tensor([1, 2])}, r"shape \(40, 68\) in q4_0"),
        ({"weight_format": torch.tensor([1, 999])}, "999, which has no kernel"),
        ({"weight_format": None}, "weight_format is None"),
        ({"weight": torch.zeros(40, 64)}, "holds torch.float32"),
        ({"weight": torch.zeros(39, 68, dtype=torch.uint8)}, r"shape \(39, 68\)"),
        ({"weight": None}, "Missing key"),
    ],
)
def test_a_bad_state_dict_is_refused_and_changes_nothing(change, message):
    model = tied_pair()
    expected, state = results(model), tied_pair(seed=1)[0].state_dict() | change
    with pytest.raises(RuntimeError, match=message):
        model[0].load_state_dict({key: t for key, t in state.items() if t is not None})
    assert torch.equal(results(model), expected)


def test_bad_arguments():
    w = nk.quantize(np.eye(32), "q8_0")
    with pytest.raises(TypeError, match="weight is of type Tensor"):
        nkt.QuantizedLinear(torch.eye(32))
    with pytest.raises(ValueError, match=r"bias has shape \(3,\)"):
        nkt.QuantizedLinear(w, torch.zeros(3))
    with pytest.raises(TypeError, match=r"dtype is torch\.int8"):
        nkt.QuantizedEmbedding(w, dtype=torch.int8)
    with pytest.raises(TypeError, match="linear is of type Embedding"):
        nkt.QuantizedLinear.from_float(nn.Embedding(2, 32), "q8_0")
    with pytest.raises(ValueError, match="max_norm"):
        nkt.QuantizedEmbedding.from_float(nn.Embedding(2, 32, max_norm=1), "q8_0")


def test_a_weight_reads_as_floats_and_refuses_to_change(device):
    weight = tied_pair(device.name)[0].weight
    floats = weight.dequantize()
    assert type(floats) is torch.Tensor and torch.equal(weight.T * 2, floats.T * 2)
    for change in (
        lambda: weight.data.add_(1),
        lambda: weight.copy_(floats),
        lambda: weight.__setitem__(0, 0),
        lambda: torch.add(floats, 1, out=weight),
        lambda: setattr(weight, "data", floats),
    ):
        with pytest.raises(RuntimeError, match="read-only"):
            change()


def test_autocast(device):
    with torch.autocast(device.name, torch.bfloat16):
        assert results(tied_pair(device.name)).dtype == torch.bfloat16


def test_batch_sizes_and_modules_of_one_shape_share_a_graph(device):
    run, counter = compiled(lambda model, ids: model(ids), dynamic=True)
    with torch.inference_mode():
        for batch in range(2, 12):
            model, ids = tied_pair(device.name, seed=batch), torch.arange(batch, device=device.name)
            assert torch.equal(run(model, ids), model(ids))
    assert counter.frame_count == 1


def test_inductor_follows_new_weights_and_draws_anew(device):
    """On a GPU, the later calls with each set of weights replay a CUDA graph."""
    model, ids = tied_pair(device.name), torch.arange(32, device=device.name)

    def step(ids):
        logits = model(ids)
        return logits, nk.sample(logits, temperature=1e4)

    run, draws = torch.compile(step, fullgraph=True, mode="reduce-overhead"), set()
    for seed in (1, 2):
        model.load_state_dict(tied_pair(seed=seed).state_dict())
        with torch.inference_mode():
            for _ in range(4):
                logits, tokens = run(ids)
                assert torch.equal(logits, model(ids))
                draws.add(tuple(tokens.tolist()))
    assert len(draws) == 8


def test_a_cuda_graph_follows_loaded_and_replaced_weights(device):
    """An allocator would give the third weights the address that the first had."""
    layer, x = tied_pair(device.name)[1], torch.ones(3, 64, device=device.name)
    run = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for seed in range(1, 7):
        other = tied_pair(device.name, seed)[1]
        if seed % 3:
            layer.load_state_dict(other.state_dict())
        else:
            layer.weight, layer.bias = other.weight, other.bias
        with torch.inference_mode():
            for _ in range(3):
                assert torch.equal(run(x), other(x))


def test_the_layers_operators_pass_opcheck_and_take_unmerged_weights(device):
    layers, x = [tied_pair(device.name, seed)[1] for seed in (0, 1)], torch.ones(3, 64)
    x, bias = x.to(device.name), torch.cat([layer.bias.detach() for layer in layers])
    arguments = x, [layer.weight for layer in layers], bias
    expected = torch.cat([layer(x) for layer in layers], -1)
    assert torch.equal(torch.ops.numbakern.layer_linear.default(*arguments), expected)
    torch.library.opcheck(torch.ops.numbakern.layer_linear.default, arguments)
    stack = QuantizedWeight(nk.quantize(x.new_ones(2, 64, 64), "q8_0"), torch.float32)
    ids = torch.tensor([[0], [1], [0]], device=device.name)
    arguments = x, [stack] * 3, ids, x[:, :1], [], "silu"
    torch.library.opcheck(torch.ops.numbakern.layer_moe.default, arguments)


def test_torch_is_imported_only_with_the_modules_and_those_need_no_transformers():
    code = """
        import sys
        import numbakern
        print("torch" in sys.modules)
        sys.modules["transformers"] = None
        import numbakern.torch
        print(numbakern.torch.QuantizedLinear.__name__)
    """
    assert run_code(code).split() == ["False", "QuantizedLinear"]
