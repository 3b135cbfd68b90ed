"""Exact behaviour of `sample`: cuts, ties, special values, seeds and arguments."""

from itertools import cycle

import numpy as np
import pytest

import numbakern as nk
from tests.sampling import reference
from tests.sampling.rows import EVERY_PATH, SHAPED, random_logits, shaped, special_rows
from tests.sanitized import repeats

pytestmark = pytest.mark.kernels
INF, NAN = np.inf, np.nan


def support(device, row, **settings):
    tokens = nk.sample(device.array([row], np.float32), indices=[0] * 3000, seed=1, **settings)
    return set(device.numpy(tokens).tolist())


@pytest.mark.parametrize(
    ("row", "settings", "kept"),
    [
        ([0.5, 0.25, 0.125, 0.125], {"top_p": 0.5}, {0}),
        ([0.5, 0.25, 0.125, 0.125], {"top_p": 0.75}, {0, 1}),
        ([0.5, 0.25, 0.125, 0.125], {"top_p": 0.76}, {0, 1, 2}),
        ([0.5, 0.25, 0.125, 0.125], {"top_k": 3}, {0, 1, 2}),
        ([0.5, 0.25, 0.125, 0.125], {"min_p": 0.5}, {0, 1}),
        ([0.25, 0.5, 0.5], {"temperature": np.float32(1)}, {0, 1, 2}),
        ([0.25, 0.5, 0.5], {"top_p": 0.0}, {1}),
        ([0.25, 0.5, 0.5], {"min_p": 1.0}, {1, 2}),
        ([0.4, 0.3, 0.2, 0.1], {"top_k": 2, "top_p": 0.5, "min_p": 0.01}, {0}),
        ([0.4, 0.3, 0.2, 0.1], {"top_k": 2, "top_p": 0.5, "filter_order": "joint"}, {0, 1}),
        ([0, 0.5, NAN, -1, 0.5, 0], {}, {1, 4}),
        ([1, INF, 3e38, INF], {}, {1, 3}),
        ([0, NAN, -2], {"top_p": 0.9}, {-1}),
    ],
)
def test_kept_sets_of_probabilities(device, row, settings, kept):
    assert support(device, row, from_probs=True, **settings) == kept


@pytest.mark.parametrize(
    ("row", "settings", "kept"),
    [
        ([1, -INF, 3, 3], {"temperature": 0}, {2}),
        ([1, 3, 2.9999], {"temperature": 9e-6}, {1}),
        ([3e38, -3e38, 2.9e38], {"temperature": 1e-5}, {0}),
        ([0, -INF, 50], {"temperature": INF}, {0, 2}),
        ([0, -INF, 50], {"temperature": 10**400}, {0, 2}),
        ([NAN, 0, -INF, 0], {}, {1, 3}),
        ([5, INF, NAN, INF], {}, {1, 3}),
        ([5, INF, INF, INF], {"top_k": 2}, {1, 2}),
        ([5, INF, INF, INF], {"top_p": 0.5, "min_p": 0.5}, {1, 2}),
        ([-0.0, 0.0, -0.0, 0.0], {"top_k": 3}, {0, 1, 2}),
        ([-INF, 2, -INF, 1], {"top_k": 3}, {1, 3}),
        ([1, 1, 1], {"top_k": -1}, {0, 1, 2}),
        ([1, 1, 1], {"top_k": 2**40}, {0, 1, 2}),
        ([-INF, -INF], {"top_k": 1}, {-1}),
        ([NAN, NAN], {"top_p": 0.9}, {-1}),
    ],
)
def test_kept_sets_of_logits(device, row, settings, kept):
    assert support(device, row, **settings) == kept


@pytest.mark.parametrize("kind", SHAPED)
@pytest.mark.parametrize("k", [2, 100, 257, 700, 1100])
@pytest.mark.parametrize("draws_at_once", [4, repeats(25_000)])  # a cluster to a row, and one block
def test_top_k_keeps_exactly_the_first_k(device, kind, k, draws_at_once):
    row = shaped(kind, 20_011)
    logits, seen = device.array(row[None]), []
    for offset in range(1 if draws_at_once > 4 else repeats(100, 8)):
        indices = device.xp.zeros(draws_at_once, np.int32)
        seen.append(
            nk.sample(logits, indices=indices, top_k=k, temperature=1e6, seed=1, offset=offset)
        )
    drawn = set(device.numpy(device.xp.concatenate(seen)).tolist())
    first = set(reference.order_of(row)[:k].tolist())
    assert drawn == first if draws_at_once > 20 * k or k == 2 else drawn <= first


def test_the_largest_vocabulary(device):
    logits = device.xp.zeros((2, 2**24), np.float16)
    logits[0, -1], logits[1, 12_345_678] = 60, 60
    assert nk.sample(logits, seed=0).tolist() == [2**24 - 1, 12_345_678]
    assert nk.sample(logits, top_k=2, top_p=0.5, seed=0).tolist() == [2**24 - 1, 12_345_678]


@pytest.mark.parametrize("filters", EVERY_PATH, ids=str)
@pytest.mark.parametrize("from_probs", [False, True])
def test_special_rows_give_a_kept_token_and_disturb_no_other(device, filters, from_probs):
    special, ordinary = special_rows(40_003), np.abs(random_logits(1, 40_003))
    rows = np.stack([row for pair in zip(special, cycle(ordinary)) for row in pair])
    settings = {"from_probs": from_probs, **filters}
    tokens = nk.sample(device.array(rows), seed=[5] * len(rows), **settings).tolist()
    assert set(tokens[1::2]) == set(
        nk.sample(device.array(ordinary), seed=[5], **settings).tolist()
    )
    for row, token in zip(special, tokens[::2], strict=True):
        chances = reference.distribution(row, **settings)
        assert token >= 0 and chances[token] > 0 if chances.any() else token == -1


def test_rows_with_different_settings_share_a_batch(device):
    row = np.float32([1, -INF, 3, 2, 0])
    settings = {
        "temperature": [0, -1, NAN, 1, 1, 1, 1, 1],
        "top_k": [0, 0, 0, 2, 0, 0, 0, 0],
        "top_p": [1, 1, 1, 1, -5, 7, 0.9, 1],
        "min_p": [0, 0, 0, 0, 0, -1, 0, 4],
    }
    arrays = {name: device.array(value) for name, value in settings.items()}
    indices = np.repeat(np.arange(8)[:, None], 1000, 1)
    tokens = nk.sample(device.array([row] * 8), indices=device.array(indices), seed=0, **arrays)
    seen = [set(line) for line in tokens.tolist()]
    assert seen == [{2}, {2}, {2}, {2, 3}, {2}, {0, 2, 3, 4}, {0, 2, 3}, {2}]


@pytest.mark.parametrize(("vocabulary", "words"), [(70, 3), (70, 2), (4096, 128), (5000, 200)])
@pytest.mark.parametrize("filters", [*EVERY_PATH, {"temperature": 0}], ids=str)
def test_grammar_masks(device, vocabulary, words, filters):
    logits, rng = random_logits(2, vocabulary), np.random.default_rng(1)
    mask = rng.integers(-(2**31), 2**31, (2, words), np.int32)
    allowed = np.unpackbits(mask[1].view(np.uint8), count=vocabulary, bitorder="little")
    tokens = nk.sample(
        device.array(logits), bitmask=device.array(mask), indices=[1] * 4000, seed=2, **filters
    )
    chances = reference.distribution(np.where(allowed, logits[1], -INF), **filters)
    assert reference.p_value(device.numpy(tokens), chances) > reference.SIGNIFICANCE


def test_rows_with_nothing_to_draw_disturb_no_other(device):
    logits = device.array([[0, 9], [NAN, NAN], [9, 0]], np.float32)
    tokens = nk.sample(logits, temperature=0, bitmask=[[3], [3], [0]], indices=[0, 1, 2, 3, -1, 0])
    assert tokens.tolist() == [1, -1, -1, -1, -1, 1]
    assert nk.sample(logits, bitmask=device.xp.zeros((3, 0), np.int32)).tolist() == [-1] * 3


@pytest.mark.parametrize("filters", EVERY_PATH, ids=str)
@pytest.mark.parametrize("vocabulary", [32_001, 128_512])  # clusters of 1, 4, 8 and 16
def test_a_seeded_request_ignores_its_batch_and_slot(device, filters, vocabulary):
    logits = device.array(random_logits(150, vocabulary))
    seeds = np.arange(150, dtype=np.uint64) + 2**63
    together = nk.sample(logits, seed=device.array(seeds), offset=4, **filters).tolist()
    for part in (slice(7, 8), slice(144, 150), slice(20, 50), slice(40, 150)):
        apart = nk.sample(logits[part], seed=seeds[part].tolist(), offset=4, **filters)
        assert apart.tolist() == together[part]


def test_seeds_and_offsets_matter_in_all_their_bits(device):
    logits = device.xp.zeros((16, 1000), np.float32)
    pairs = [(1, 0), (2, 0), (1 + 2**32, 0), (1, 1), (1, 2**32), (None, 0), (None, 0)]
    results = [
        tuple(nk.sample(logits, seed=seed, offset=offset).tolist()) for seed, offset in pairs
    ]
    assert len(set(results)) == len(pairs)
    assert len(set(results[0])) > 10  # a shared seed still gives each row its own draw
    assert (
        tuple(nk.sample(logits, seed=device.array(1), offset=device.array(0)).tolist())
        == results[0]
    )


@pytest.mark.parametrize("filters", EVERY_PATH, ids=str)
def test_a_seeded_request_ignores_the_thread_count(filters):
    logits, most = random_logits(20, 200_003), nk.get_num_threads()
    # With a second thread, these share each row.
    alone = [nk.sample(row, seed=seed, **filters).tolist() for seed, row in enumerate(logits)]
    assert nk.sample(logits, seed=list(range(20)), **filters).tolist() == alone
    nk.set_num_threads(1)
    try:
        assert nk.sample(logits, seed=list(range(20)), **filters).tolist() == alone
    finally:
        nk.set_num_threads(most)


@pytest.mark.parametrize("filters", EVERY_PATH, ids=str)
def test_both_devices_draw_the_same_tokens(cuda, filters):
    logits, indices = random_logits(8, 128_512), np.arange(repeats(8000)) % 8
    on_cpu = nk.sample(logits, indices=indices, seed=6, **filters)
    on_gpu = nk.sample(cuda.array(logits), indices=cuda.array(indices), seed=6, **filters)
    assert np.mean(on_cpu != on_gpu.get()) < 1e-3


def test_a_repeated_call_is_judged_by_its_own_arguments(device):
    logits = device.array(random_logits(3, 40))
    out = device.xp.empty(3, np.int32)  # which takes a call the long way
    for rows in (logits, -logits, logits.astype(np.float16), logits[:, ::-1]):
        for settings in ({"top_k": 5}, {"top_k": 5, "top_p": 0.3}, {"top_k": 5, "offset": 2**63}):
            expected = nk.sample(rows, seed=8, out=out, **settings).tolist()
            for _ in range(3):
                assert nk.sample(rows, seed=8, **settings).tolist() == expected
    for _ in range(3):
        with pytest.raises(ValueError, match=r"top_p is 1\.5"):
            nk.sample(logits, top_p=1.5, seed=8)
    with pytest.raises(TypeError, match=r"top_k is 5\.0"):
        nk.sample(logits, top_k=5.0, seed=8)
    with pytest.raises(TypeError, match="top_p is True"):
        nk.sample(logits, top_k=5, top_p=True, seed=8)


def test_shapes_strides_and_out(device):
    logits = device.array(random_logits(3, 4, 50))
    expected = device.numpy(logits).argmax(-1)
    assert nk.sample(logits, temperature=0).tolist() == expected.tolist()
    assert nk.sample(logits[1, 2], temperature=0).tolist() == expected[1, 2]
    assert (
        nk.sample(logits.astype(np.float64).transpose(1, 0, 2), temperature=0).tolist()
        == expected.T.tolist()
    )
    assert nk.sample(logits[:0]).shape == (0, 4)
    whole = device.xp.full((3, 8), 77, np.int32)
    out = whole[:, ::2]
    assert nk.sample(logits, temperature=device.xp.zeros((3, 4)), out=out) is out
    assert out.tolist() == expected.tolist()
    assert (whole[:, 1::2] == 77).all()


@pytest.mark.parametrize(
    ("error", "name", "value"),
    [
        (ValueError, "temperature", -0.1),
        (ValueError, "temperature", NAN),
        (TypeError, "temperature", "hot"),
        (ValueError, "temperature", [1.0, 1.0, 1.0]),
        (ValueError, "top_p", 1.5),
        (ValueError, "min_p", -0.5),
        (TypeError, "top_k", 2.5),
        (TypeError, "top_k", [1.5, 2.0]),
        (ValueError, "filter_order", "top_p_first"),
        (ValueError, "seed", 2**64),
        (ValueError, "seed", [1, 2**64]),
        (ValueError, "seed", [1, 2, 3]),
        (TypeError, "offset", None),
        (ValueError, "bitmask", [[1]]),
        (ValueError, "softcap", -1),
        (TypeError, "penalties", {"presence": 1}),
        (ValueError, "indices", [[0], [0, 1]]),
    ],
)
def test_a_bad_setting_is_named_and_changes_nothing(device, error, name, value):
    out = device.xp.full(2, 77, np.int32)
    with pytest.raises(error, match=f"^{name} "):
        nk.sample(device.xp.zeros((2, 5), np.float32), out=out, **{name: value})
    assert out.tolist() == [77, 77]


def test_bad_arrays_are_named(device):
    xp = device.xp
    with pytest.raises(TypeError, match="logits is of type list"):
        nk.sample([[0.0, 1.0]])
    with pytest.raises(TypeError, match="logits has dtype int32"):
        nk.sample(xp.zeros((1, 4), np.int32))
    for vocabulary in (0, 2**24 + 1):
        with pytest.raises(ValueError, match="vocabulary V from 1 to 16777216"):
            nk.sample(xp.zeros((0, vocabulary), np.float32))
    with pytest.raises(ValueError, match="2-D with indices"):
        nk.sample(xp.zeros(4, np.float32), indices=[0])
    with pytest.raises(TypeError, match="out has dtype int16; expected int32 or int64"):
        nk.sample(xp.zeros((1, 4), np.float32), out=xp.zeros(1, np.int16))
    with pytest.raises(ValueError, match=r"out has shape \(2,\); expected \(1,\)"):
        nk.sample(xp.zeros((1, 4), np.float32), out=xp.zeros(2, np.int32))
