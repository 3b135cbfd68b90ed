"""FlashInfer's samplers: their arguments, and that each draws what its name says."""

import inspect

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from numbakern import sampling
from tests.sampling import reference
from tests.sampling.rows import SEEDS, is_near_a_cut, logit_rows

pytestmark = pytest.mark.kernels

COMMON = "deterministic=True, generator=None, check_nan=False, seed=None, offset=None"
ORDER = "indices=None, filter_apply_order='top_k_first'"
POSITIONAL = {
    "softmax": "logits, temperature=None, enable_pdl=None",
    "log_softmax": "logits, temperature=None",
    "sampling_from_logits": f"logits, indices=None, {COMMON}",
    "sampling_from_probs": f"probs, indices=None, {COMMON}, return_valid=False",
    "top_p_sampling_from_probs": f"probs, top_p, indices=None, {COMMON}, return_valid=False",
    "top_k_sampling_from_probs": f"probs, top_k, indices=None, {COMMON}, return_valid=False",
    "min_p_sampling_from_probs": f"probs, min_p, indices=None, {COMMON}, return_valid=False",
    "top_k_top_p_sampling_from_probs": (
        f"probs, top_k, top_p, {ORDER}, {COMMON}, return_valid=False, top_k_max=None"
    ),
    "top_k_top_p_sampling_from_logits": f"logits, top_k, top_p, {ORDER}, {COMMON}, top_k_max=None",
    "top_p_renorm_probs": "probs, top_p, is_deterministic=False",
    "top_p_renorm_prob": "probs, top_p, is_deterministic=False",
    "top_k_renorm_probs": "probs, top_k, is_deterministic=False",
    "top_k_renorm_prob": "probs, top_k, is_deterministic=False",
    "top_k_mask_logits": "logits, top_k",
    "chain_speculative_sampling": (
        "draft_probs, draft_token_ids, target_probs, maybe_output_accepted_token_num=None, "
        "maybe_output_emitted_draft_token_num=None, deterministic=True, generator=None, "
        "seed=None, offset=None"
    ),
}
SAMPLERS = [name for name in POSITIONAL if "sampling_from" in name]
SETTINGS = {
    "top_k": st.sampled_from([1, 3, 60, 1500]),
    "top_p": st.floats(0.02, 0.98),
    "min_p": st.floats(0.001, 0.9),
    "filter_apply_order": st.sampled_from(["top_k_first", "joint"]),
    "temperature": st.floats(0.3, 2),
}


@pytest.mark.parametrize("name", POSITIONAL)
def test_arguments_come_in_flashinfers_order(name):
    parameters = inspect.signature(getattr(sampling, name)).parameters.values()
    positional = [p.replace(annotation=p.empty) for p in parameters if p.kind != p.KEYWORD_ONLY]
    assert ", ".join(map(str, positional)) == POSITIONAL[name]


@pytest.mark.parametrize("name", SAMPLERS)
@given(row=logit_rows(), seed=SEEDS, data=st.data())
def test_a_sampler_follows_its_distribution(device, name, row, seed, data):
    sampler, from_probs = getattr(sampling, name), name.endswith("probs")
    takes = inspect.signature(sampler).parameters
    settings = {key: data.draw(values) for key, values in SETTINGS.items() if key in takes}
    filters = {key.replace("_apply", ""): value for key, value in settings.items()}
    row = np.float32(reference.distribution(row) if from_probs else row)
    assume(not is_near_a_cut(row, {"from_probs": from_probs, **filters}))
    indices = device.xp.zeros(4000, np.int32)
    tokens = sampler(device.array(row[None]), indices=indices, seed=seed, **settings)
    chances = reference.distribution(row, from_probs=from_probs, **filters)
    assert reference.p_value(device.numpy(tokens), chances) > reference.SIGNIFICANCE


def test_settings_are_read_at_the_source_row(device):
    probs, indices = device.array([[0.3, 0.7]] * 2, np.float32), [[1] * 100, [0] * 100]
    ids = sampling.top_k_sampling_from_probs(probs, device.array([1, 2]), indices, seed=0)
    assert [set(row) for row in ids.tolist()] == [{0, 1}, {1}]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("rows", [0, 2])
def test_ids_have_the_dtype_of_the_indices(device, dtype, rows):
    probs, indices = device.xp.eye(2, dtype=np.float32)[:rows], device.array([1, 2, -1, 0], dtype)
    ids, valid = sampling.sampling_from_probs(probs, indices, return_valid=True)
    assert (ids.dtype, valid.dtype) == (dtype, bool)
    assert ids.tolist() == [rows // 2, 0, 0, 0]
    assert valid.tolist() == [rows > 0, False, False, rows > 0]
    assert sampling.sampling_from_probs(probs).dtype == np.int32
    out = device.xp.empty(4, dtype)
    assert sampling.sampling_from_probs(probs, indices, out=out) is out


def test_ways_of_giving_one_seed_agree(device):
    probs = device.xp.ones((50, 1000), np.float32)

    def ids(**randomness):
        return sampling.sampling_from_probs(probs, **randomness).tolist()

    assert ids(seed=3) == ids(seed=3, offset=0) == ids(seed=3, deterministic=False)
    assert ids(seed=3) == ids(seed=3, batch_invariant=True) == ids(seed=[3], offset=[0])
    assert ids(seed=3) == ids(seed=device.array([3], np.uint64), offset=device.array([0]))
    assert ids(seed=3) == sampling.sample(probs, from_probs=True, seed=3).tolist()
    assert ids(seed=3) != ids(seed=3, offset=1) and ids() != ids()


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
def test_a_numpy_generator_advances_unless_the_call_fails(device, make):
    probs, first, second = device.xp.ones((20, 1000), np.float32), make(1), make(1)
    ids = [sampling.sampling_from_probs(probs, generator=first).tolist() for _ in range(2)]
    with pytest.raises(TypeError, match="out has dtype"):
        sampling.sampling_from_probs(probs, generator=second, out=probs)
    again = [sampling.sampling_from_probs(probs, generator=second).tolist() for _ in range(2)]
    assert ids == again and ids[0] != ids[1]
    with pytest.raises(TypeError, match="generator is of type int"):
        sampling.sampling_from_probs(probs, generator=7)


def test_torch_input_follows_torchs_generators(device):
    torch = pytest.importorskip("torch")
    if device.name == "cuda" and not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    probs = torch.ones((20, 1000), dtype=torch.bfloat16, device=device.name)
    runs = []
    for _ in range(2):
        torch.manual_seed(4)
        own = torch.Generator(device.name).manual_seed(5)
        runs.append([sampling.sampling_from_probs(probs, generator=g) for g in (None, own) * 2])
    assert all(ids.device == probs.device and ids.dtype == torch.int32 for ids in runs[0])
    assert torch.stack(runs[0]).tolist() == torch.stack(runs[1]).tolist()
    assert len({tuple(ids.tolist()) for ids in runs[0]}) == 4
    assert sampling.sampling_from_probs(probs, return_valid=True)[1].dtype == torch.bool


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("where", [0, 8191, 8192, 29_999])
def test_check_nan(device, dtype, where):
    logits, out = device.xp.zeros((3, 10_000), dtype), device.xp.full(3, 77_777, np.int32)
    logits[1, 5] = np.inf
    assert sampling.sampling_from_logits(logits, check_nan=True).tolist()[1] == 5
    logits.reshape(-1)[where] = np.nan
    with pytest.raises(ValueError, match="logits holds NaN"):
        sampling.sampling_from_logits(logits, check_nan=True, out=out)
    assert out.tolist() == [77_777] * 3


@pytest.mark.parametrize(
    ("name", "value"),
    [("top_k", [1, 2, 3]), ("top_p", [[0.5, 0.5]]), ("filter_apply_order", "any"), ("seed", [])],
)
def test_a_bad_argument_is_named(device, name, value):
    settings = {"top_k": 2, "top_p": 0.5, name: value}
    with pytest.raises(ValueError, match=f"^{name} "):
        sampling.top_k_top_p_sampling_from_probs(device.xp.ones((2, 5), np.float32), **settings)
