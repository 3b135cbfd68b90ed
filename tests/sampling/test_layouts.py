"""The forms that rows, settings, masks, seeds and indices may take."""

import numpy as np
import pytest

import numbakern as nk
from numbakern import sampling
from tests.sampling.memory import usual_peak
from tests.sampling.rows import DTYPES, EVERY_PATH, random_logits
from tests.sanitized import repeats

ON_ROWS = {
    "sample": lambda rows: nk.sample(rows, top_k=9, seed=1),
    "softmax": sampling.softmax,
    "mask": lambda rows: sampling.top_k_mask_logits(rows, 3),
    "top_k": lambda rows: sampling.top_k(rows, 3, tie_break=2)[1],
    "log_probs": lambda rows: sampling.sample_with_log_probs(rows, 2, seed=1).top_log_probs,
    "check_nan": lambda rows: sampling.sampling_from_logits(rows, seed=1, check_nan=True),
}
SLICES = {
    "padded": np.s_[..., :1030],
    "shifted": np.s_[..., 3:1033],
    "last position": np.s_[:, -1, :1030],
    "uneven": np.s_[:, :2, :1030],
    "backwards": np.s_[::-1, 0, :1030],
}


@pytest.mark.parametrize("name", ON_ROWS)
@pytest.mark.parametrize("part", SLICES)
def test_sliced_rows_give_what_their_copy_does(device, name, part):
    for count, padding in [(2, 1040), (3, 1041), (1, 1040), (4, 1100), (3, 1100)]:
        whole = device.xp.full((count, 3, padding), np.nan, np.float32)
        rows = whole[SLICES[part]]
        rows[...] = device.array(random_logits(*rows.shape))
        assert ON_ROWS[name](rows).tolist() == ON_ROWS[name](rows.copy()).tolist()


@pytest.mark.parametrize("dtype", DTYPES)
def test_padded_rows_are_not_copied(dtype):
    rows = np.zeros((8, 50_304), dtype)[:, :50_257]

    def step():
        sampling.apply_penalties(rows, [[1]] * 8, presence=1, out=rows)
        return nk.sample(rows, temperature=0)

    assert usual_peak(step) < rows.nbytes / 4
    assert rows[:, :3].tolist() == [[0, -4, 0]] * 8


def test_padded_rows_in_place_and_under_an_out(device):
    whole = device.array(np.arange(12).reshape(3, 4), np.float32)
    rows = whole[:, :3]
    assert sampling.get_sample_index(rows, [0.5, 4.5, 9.5]).tolist() == [1, 1, 2]
    sampling.apply_penalties(rows, [[0], [3], [2]], presence=20, out=rows)
    assert whole.tolist() == [[-20, 1, 2, 3], [4, 5, 6, 7], [8, 9, -10, 11]]
    out = whole.reshape(-1)[3:].reshape(3, 3)
    sampling.top_k_mask_logits(rows, 0, out=out)
    assert out.tolist() == [[-20, 1, 2], [4, 5, 6], [8, 9, -10]]


@pytest.mark.parametrize("shape", [(), (1,), (3,), (2, 1), (1, 3), (2, 3, 1), (2, 1, 1), (1, 1, 1)])
def test_settings_broadcast_to_the_rows(device, shape):
    logits, rng = device.array(random_logits(2, 3, 50)), np.random.default_rng(0)
    for _ in range(4):
        settings = {
            "temperature": rng.uniform(0.1, 9, shape),
            "top_k": rng.integers(1, 9, shape),
            "offset": rng.integers(99, size=shape),
        }
        full = {
            name: np.broadcast_to(np.reshape(value, shape[:2]), (2, 3))
            for name, value in settings.items()
        }
        found, expected = (
            nk.sample(logits, seed=1, **{name: device.array(value) for name, value in some.items()})
            for some in (settings, full)
        )
        assert found.tolist() == expected.tolist()
    with pytest.raises(ValueError, match=r"top_p has shape \(2,\); expected .* \(2, 3\)"):
        nk.sample(logits, top_p=[0.5, 0.5])


@pytest.mark.parametrize("vocabulary", [5, 64, 1027])
def test_a_boolean_mask(device, vocabulary):
    allowed = np.random.default_rng(0).random((3, vocabulary)) < 0.5
    logits = device.xp.zeros((3, vocabulary), np.float32)
    mask = device.array(allowed)
    drawn = sampling.sample_with_log_probs(
        logits, min(vocabulary, 1024), filtered=True, bitmask=mask
    )
    for flags, ids, log_probs in zip(allowed, *map(device.numpy, drawn[3:]), strict=True):
        assert ids[np.isfinite(log_probs)].tolist() == np.flatnonzero(flags).tolist()
    with pytest.raises(ValueError, match=rf"bitmask has shape .*; expected \(3, {vocabulary}\)"):
        nk.sample(logits, bitmask=mask[:, 1:])


def test_none_in_a_list_of_seeds_is_fresh_each_time(device):
    logits = device.xp.zeros((3, 4000), np.float32)
    fixed = [nk.sample(logits, seed=[1, 2, 2**63]).tolist() for _ in range(4)][-1]
    first, fresh, last = zip(
        *(nk.sample(logits, seed=[1, None, 2**63]).tolist() for _ in range(8)), strict=True
    )
    assert ({*first}, {*last}) == ({fixed[0]}, {fixed[2]})
    assert len({*fresh}) > 4


@pytest.mark.kernels
@pytest.mark.parametrize("filters", [*EVERY_PATH, {"temperature": 0}, {"top_p": 0.01}], ids=str)
def test_draws_that_share_a_row_are_those_made_alone(device, filters):
    rows, count = device.array(random_logits(3, 3100)), repeats(700, 40)
    indices = np.random.default_rng(0).integers(-1, 4, count)
    keywords = {"seed": device.array(np.arange(count)), **filters}
    alone = device.numpy(nk.sample(rows[device.array(indices % 3)], **keywords))
    shared = nk.sample(rows, indices=device.array(indices), **keywords)
    assert shared.tolist() == np.where(indices == indices % 3, alone, -1).tolist()


def test_top_k_takes_flashinfers_keywords(device):
    values = device.array([[1, 5, 5, 0, 5, 1]], np.float16)
    for tie_break, ids in [(0, [1, 2, 4, 0]), (1, [1, 2, 4, 0]), (2, [4, 2, 1, 5])] * 3:
        first, indices = sampling.top_k(values, 4, True, True, tie_break, dsa_graph_safe=True)
        assert (first.tolist(), indices.tolist()) == ([[5, 5, 5, 1]], [ids])
    with pytest.raises(ValueError, match="tie_break is 3"):
        sampling.top_k(values, 1, tie_break=3)


def test_seeds_and_offsets_from_a_generator(device, torch):
    def pairs(generator):
        return [sampling.get_seed_and_offset(5, generator, device.name) for _ in range(3)]

    first = pairs(torch.Generator(device.name).manual_seed(7))
    assert len({*first}) == 3
    assert device.name == "cpu" or first == [(7, 0), (7, 8), (7, 16)]
    torch.manual_seed(7)
    assert pairs(None) == first
    assert pairs(np.random.default_rng(1)) == pairs(np.random.default_rng(1)) != first
    with pytest.raises(ValueError, match="increment is -1"):
        sampling.get_seed_and_offset(-1)
