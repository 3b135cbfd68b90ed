"""FBGEMM's populate ops and its lookup leave the state that FBGEMM does."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numbakern as nk
from tests.cache.fbgemm_model import TYPE_BITS, State, set_of
from tests.devices import spaced

pytestmark = pytest.mark.kernels
policies = pytest.mark.parametrize("policy", ["lru", "lfu"])
ONE_TABLE = [(200, 12, 2)]


def assert_same(device, state, expected):
    for name in ("tags", "lru", "lfu", "cached", "stats", "weights"):
        found = getattr(state, name)
        found = found if isinstance(found, np.ndarray) else device.numpy(found)
        np.testing.assert_array_equal(found, getattr(expected, name), name)


@policies
def test_the_states_that_fbgemm_recorded(device, policy):
    """fbgemm-states.npz has FBGEMM 1.6.0's arrays on a GPU after each of 16 requests."""
    recorded = np.load(Path(__file__).with_name("fbgemm-states.npz"))
    model = State.of([(300, 12, 2)] * 2, sets=3)
    state = model.converted(device.array)
    for step in range(1, 17):
        keys = device.array(recorded[f"keys_{step}"])
        state.populate(policy, keys, step, gathers=True)
        slots = nk.cache.lxu_cache_lookup(keys, state.tags, 600)
        found = {"tags": state.tags, "state": getattr(state, policy), "locations": slots}
        for name, array in found.items():
            assert array.tolist() == recorded[f"{policy}_{name}_{step}"].tolist(), (name, step)
        model.model(policy, keys.tolist(), step)
        assert_same(device, state, model)


@pytest.mark.parametrize("lowest", [-40, 0, 2**15 - 30, 2**40])
def test_crowded_sets_rank_any_counts(device, lowest):
    """A GPU thins out long chains by a word that has only 15 bits for a count."""
    rng, model = np.random.default_rng(0), State.of([(3000, 12, 2)], sets=4)
    model.lfu[:] = lowest + rng.integers(0, 41, len(model.lfu))
    state = model.converted(device.array)
    for count in (2500, 1300):
        keys = rng.integers(0, 3000, count).tolist()
        state.populate("lfu", device.array(keys), 1)
        model.model("lfu", keys, 1)
        assert_same(device, state, model)


@policies
@given(
    shapes=st.lists(
        st.tuples(
            st.sampled_from([1, 90, 3000]),
            st.sampled_from([1, 12, 50]),
            st.sampled_from(list(TYPE_BITS)),
        ),
        min_size=1,
        max_size=3,
    ),
    sets=st.sampled_from([1, 3, 40]),
    alignment=st.sampled_from([1, 16]),
    requests=st.lists(
        st.tuples(st.sampled_from([0, 1, 40, 300, 2500]), st.sampled_from([0, 1, 1, 2**61])),
        max_size=6,
    ),
    dtype=st.sampled_from([np.int32, np.int64]),
    seed=st.integers(0, 1000),
)
def test_any_requests_match_the_model(
    device, policy, shapes, sets, alignment, requests, dtype, seed
):
    rng, model, now = np.random.default_rng(seed), State.of(shapes, sets, alignment), 1
    state = model.converted(device.array)
    for count, elapsed in requests:
        now = min(now + elapsed, 2**63 - 1)
        keys = (rng.zipf(rng.choice([1.01, 1.4]), count) * 7 % (model.total + 5) - 2).tolist()
        gathers = policy == "lru" and rng.random() < 0.7
        state.populate(policy, device.array(keys, dtype), now, gathers)
        before = model.stats.copy()
        model.model(policy, keys, now)
        if not gathers:
            model.stats = before
        slots = nk.cache.lxu_cache_lookup(
            device.array(keys, dtype), state.tags, model.total, gathers, state.stats
        )
        assert slots.dtype == np.int32 and slots.tolist() == model.locate(keys)
        valid = [key for key in keys if key >= 0 and key != model.total]
        model.stats[5] += gathers * model.locate(valid).count(-1)
        assert_same(device, state, model)


@policies
@pytest.mark.parametrize("order", [np.sort, lambda keys: np.sort(keys)[::-1], np.array])
def test_a_request_of_many_tasks_in_any_order(device, policy, order):
    rng, model = np.random.default_rng(0), State.of([(30_000, 4, 2)], sets=50)
    state = model.converted(device.array)
    for now in (1, 2):
        keys = order(rng.integers(0, 30_000, 40_000))
        state.populate(policy, device.array(keys), now, gathers=True)
        model.model(policy, keys.tolist(), now)
    assert_same(device, state, model)


def test_known_sets(device):
    known = {0: 0, 1: 231604, 2: 51447, 12345: 13753, 49999999: 242954, 2**32 + 5: 89702}
    assert {key: set_of(key, 312_500) for key in known} == known
    tags = np.full((312_500, 32), -1)
    tags[list(known.values()), [0, 5, 15, 16, 31, 20]] = list(known)
    slots = nk.cache.lxu_cache_lookup([*known, 5, -1], device.array(tags), invalid_index=7)
    assert slots.tolist() == [*np.array(list(known.values())) * 32 + [0, 5, 15, 16, 31, 20], -1, -1]


def test_known_lru_steps(device):
    state = State.of(ONE_TABLE, sets=1).converted(device.array)
    state.populate("lru", range(40), 0)
    assert state.tags.tolist() == [[-1] * 32]
    state.populate("lru", range(40), 1, gathers=True)
    nk.cache.lxu_cache_lookup(range(40), state.tags, 200, True, state.stats)
    assert state.tags.tolist() == [[*range(32)]] and state.stats.tolist() == [1, 40, 40, 40, 8, 8]
    state.populate("lru", [0, 100], 2)
    assert state.tags[0, :3].tolist() == [0, 100, 2]


def test_one_new_key_a_step_fills_the_ways_in_fbgemm_s_order(device):
    state = State.of(ONE_TABLE, sets=1).converted(device.array)
    for key in range(10):
        state.populate("lru", [key], key + 1)
    slots = nk.cache.lxu_cache_lookup(range(10), state.tags)
    assert slots.tolist() == [0, 1, 3, 2, 7, 5, 6, 4, 15, 11]


def test_known_lfu_steps(device):
    state = State.of(ONE_TABLE, sets=1).converted(device.array)
    state.populate("lfu", [*range(32)] * 2, 0)
    for first_way in (0, 100):
        state.populate("lfu", [100], 0)
        assert state.tags[0, 0] == first_way


def test_a_limited_lookup_leaves_later_outputs(device):
    state = State.of(ONE_TABLE, sets=1).converted(device.array)
    state.populate("lru", [5, 6, 7], 1)
    for limit, expected in ((2, [0, 1, 9]), (-4, [9, 9, 9]), (2**31 - 1, [0, 1, 2])):
        out, count = device.array([9, 0] * 3, np.int32)[::2], device.array([limit], np.int32)
        assert nk.cache.lxu_cache_lookup([5, 6, 7], state.tags, -1, False, None, count, out) is out
        assert out.tolist() == expected
    assert nk.cache.lxu_cache_lookup([5, 6], state.tags, num_uniq_cache_indices=[1]).tolist() == [
        0,
        -1,
    ]


@policies
@pytest.mark.parametrize("step", [1, 2], ids=["misaligned", "strided"])
def test_awkward_state_arrays_are_changed_in_place(device, policy, step):
    model, keys = State.of(ONE_TABLE, sets=2), list(range(0, 200, 3))
    state = model.converted(lambda array: spaced(device, array, step))
    state.populate(policy, keys, 1, gathers=True)
    model.model(policy, keys, 1)
    assert_same(device, state, model)
    assert nk.cache.lxu_cache_lookup(keys, state.tags).tolist() == model.locate(keys)


@policies
@pytest.mark.parametrize(
    ("name", "at", "value"),
    [
        ("table_map", 150, 2),
        ("table_map", 150, -1),
        ("cumsum", 1, -1),
        ("cumsum", 1, 151),
        ("weights_offsets", 1, -16),
        ("weights_offsets", 1, 3328 - 50 * 16 - 15),
        ("weights_offsets", 1, 2**63 - 1),
        ("weights_tys", 1, 5),
        ("D_offsets", 2, 12),
        ("D_offsets", 2, 25),
    ],
)
def test_a_row_outside_the_arrays_is_never_admitted(device, policy, name, at, value):
    state = State.of([(100, 12, 2)] * 2, sets=1)
    getattr(state, name)[at] = value
    state.tags[0, 1:4] = 2**40, -7, 200
    state = state.converted(device.array)
    state.populate(policy, [150, 3, 2**62, -(2**63)], 1)
    assert nk.cache.lxu_cache_lookup([150, 3], state.tags).tolist() == [-1, 0]


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("tags", np.zeros((1, 1), np.int64), ValueError, "lxu_cache_state has shape"),
        ("tags", np.zeros((0, 32), np.int64), ValueError, "lxu_cache_state has shape"),
        ("tags", np.zeros((1, 32), np.int32), TypeError, "lxu_cache_state has dtype int32"),
        ("cached", np.zeros((31, 16), np.uint8), ValueError, "lxu_cache_weights has shape"),
        ("lru", np.zeros((2, 32), np.int64), ValueError, "lru_state has shape"),
        ("lfu", np.zeros(200, np.int64), ValueError, "lfu_state has shape"),
        ("stats", None, TypeError, "uvm_cache_stats is None"),
        ("total", 201, ValueError, "cache_index_table_map has 200 entries; expected 201"),
        ("D_offsets", np.int32([0]), ValueError, "D_offsets has 1 entries; expected 2"),
        ("weights", np.zeros(9, np.float32), TypeError, "weights has dtype float32"),
        ("alignment", 0, ValueError, "row_alignment is 0"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(device, name, value, error, message):
    model = State.of(ONE_TABLE, sets=1)
    state = model.converted(device.array)
    good = getattr(state, name)
    setattr(state, name, device.array(value) if isinstance(value, np.ndarray) else value)
    with pytest.raises(error, match=message):
        state.populate("lfu" if name == "lfu" else "lru", [1, 2], 1, gathers=True)
    setattr(state, name, good)
    assert_same(device, state, model)


def test_read_only_state_is_refused():
    state = State.of(ONE_TABLE, sets=1)
    state.cached.flags.writeable = False
    with pytest.raises(ValueError, match="lxu_cache_weights is read-only"):
        state.populate("lru", [1], 1)
    assert (state.tags == -1).all()


def test_torch_state_gives_torch_results():
    torch = pytest.importorskip("torch")
    state = State.of(ONE_TABLE, sets=1).converted(torch.from_numpy)
    state.populate("lru", torch.tensor([7, 3]), 1)
    slots = nk.cache.lxu_cache_lookup(torch.tensor([3, 7, 8]), state.tags)
    assert torch.equal(slots, torch.tensor([0, 1, -1], dtype=torch.int32))


@policies
def test_a_gpu_reads_pinned_weights_and_refuses_pageable_ones(cuda, policy):
    model = State.of(ONE_TABLE, sets=2)
    state = model.converted(cuda.array)
    state.weights = model.weights
    with pytest.raises(ValueError, match="weights is in pageable"):
        state.populate(policy, [1], 1)
    state.weights = nk.cache.pinned_empty(model.weights.shape, np.uint8)
    state.weights[:] = model.weights
    state.populate(policy, range(50), 1, gathers=True)
    model.model(policy, range(50), 1)
    assert_same(cuda, state, model)


@policies
def test_populating_and_looking_up_replay_in_a_graph(cuda, policy):
    model, keys = State.of(ONE_TABLE, sets=2), cuda.array(np.arange(30))
    state = model.converted(cuda.array)
    state.populate(policy, keys, 1, gathers=True)
    model.model(policy, keys.tolist(), 1)
    slots = nk.cache.lxu_cache_lookup(keys, state.tags)
    cuda.xp.cuda.Device().synchronize()
    with cuda.xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        state.populate(policy, keys, 2, gathers=True)
        nk.cache.lxu_cache_lookup(keys, state.tags, lxu_cache_locations_output=slots)
        graph = stream.end_capture()
        for _ in range(3):
            keys += 20
            graph.launch()
            model.model(policy, keys.tolist(), 2)
            assert slots.tolist() == model.locate(keys.tolist())
        assert_same(cuda, state, model)
