import sys

import gguf
import numpy as np
import pytest
import quantize_gguf

import numbakern as nk
from tests.linear import reference

#: Each tensor's shape, and its type after quantizing to Q4_K with a rule for `ffn_up`.
TENSORS = {
    "token_embd.weight": ((8, 256), "Q4_K"),
    "output.weight": ((8, 256), "Q6_K"),
    "blk.0.attn_norm.weight": ((256,), "F16"),
    "blk.0.attn_q.weight": ((8, 96), "Q5_0"),
    "blk.0.attn_k.weight": ((8, 40), "F16"),
    "blk.0.attn_output.weight": ((8, 256), "Q4_K"),
    "blk.0.ffn_gate_inp.weight": ((2, 256), "F16"),
    "blk.0.ffn_down_exps.weight": ((2, 8, 256), "Q4_K"),
    "blk.0.ffn_up_exps.weight": ((2, 8, 256), "Q8_0"),
    "blk.0.ffn_up_exps.bias": ((2, 256), "F16"),
}
RNG = np.random.default_rng(0)
VALUES = {name: RNG.standard_normal(shape).astype("f2") for name, (shape, _) in TENSORS.items()}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nk.save_gguf("f16.gguf", VALUES, {"general.architecture": "llama", "short": np.uint16(3)})

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["quantize_gguf.py", "f16.gguf", *arguments])
        quantize_gguf.main()

    return run


def test_each_tensor_gets_its_type_and_its_importance(run):
    stack, sums = "blk.0.ffn_down_exps.weight", RNG.lognormal(0, 2, (2, 256)).astype("f4")
    imatrix = {f"{stack}.in_sum2": sums, f"{stack}.counts": np.ones((2, 1), "f4")}
    nk.save_gguf("imatrix.gguf", imatrix, {})
    run("f16.gguf", "Q4_K", "--imatrix", "imatrix.gguf", "--tensor-type", "ffn_up=q8_0")
    reader = gguf.GGUFReader("f16.gguf")
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_K_S
    assert reader.fields["short"].types == [gguf.GGUFValueType.UINT16]
    assert [tensor.name for tensor in reader.tensors] == list(TENSORS)
    for tensor in reader.tensors:
        qtype, expected = TENSORS[tensor.name][1], VALUES[tensor.name]
        if qtype != "F16":
            importance = sums if tensor.name == stack else None
            expected = nk.quantize(expected, qtype, importance=importance).to_ggml()
        assert tensor.tensor_type.name == qtype
        np.testing.assert_array_equal(tensor.data, expected)


def test_the_table_of_targets_is_right():
    for qtype, target in quantize_gguf.TARGETS.items():
        assert target.block_weights == reference.block_weights(qtype)
        if target.file_type in list(gguf.LlamaFileType):
            assert qtype.upper() in gguf.LlamaFileType(target.file_type).name


@pytest.mark.parametrize(
    ("name", "message"),
    [("other.weight", "names no tensor"), ("output.weight", "output.weight: importance has shape")],
)
def test_another_models_imatrix_is_refused(run, tmp_path, name, message):
    nk.save_gguf("imatrix.gguf", {f"{name}.in_sum2": np.ones(7), f"{name}.counts": np.ones(1)}, {})
    with pytest.raises(ValueError, match=message):
        run("out.gguf", "q4_0", "--imatrix", "imatrix.gguf")
    assert not (tmp_path / "out.gguf").exists()
