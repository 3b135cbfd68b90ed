"""Whatever the draft, the tokens of `verify_drafts` follow the distributions of `sample`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numbakern as nk
from numbakern.sampling import verify_drafts
from tests.sampling import reference
from tests.sampling.paths import PATHS, example_of
from tests.sampling.rows import DTYPES, SEEDS, random_logits
from tests.sanitized import repeats

pytestmark = pytest.mark.kernels
INF, LONGEST = np.inf, 2


def follows(tokens, chances):
    return reference.p_value(tokens, chances) > reference.SIGNIFICANCE


def verified(device, rows, ids, probs, **keywords):
    """Every request has the same rows. The results must have the promised form."""

    def tiled(array):
        return None if array is None else device.xp.tile(device.array(array), (len(ids), 1, 1))

    keywords["bitmask"] = tiled(keywords.get("bitmask"))
    results = verify_drafts(tiled(rows), device.array(ids), tiled(probs), **keywords)
    tokens, accepted = map(device.numpy, results)
    places = np.arange(len(rows))
    assert ((tokens >= 0) == (places <= accepted[:, None])).all()
    assert (tokens[:, :-1] == ids)[places[:-1] < accepted[:, None]].all()
    return tokens, accepted


@pytest.mark.parametrize("has_probs", [False, True])
@pytest.mark.parametrize("path", PATHS)
@settings(max_examples=2)
@given(form=st.sampled_from(["logits", "masked"]), dtype=st.sampled_from(DTYPES), seed=SEEDS)
def test_every_token_follows_its_row(device, path, has_probs, form, dtype, seed):
    example, rng = example_of(path, form, dtype, seed), np.random.default_rng(seed)
    shifted = [
        example._replace(
            row=np.roll(example.row, step),
            allowed=form == "masked" and np.roll(example.allowed, step),
        )
        for step in range(LONGEST + 1)
    ]
    shifted = [some if form == "masked" else some._replace(allowed=None) for some in shifted]
    targets, count = np.stack([some.chances() for some in shifted]), repeats(1500)
    # Drafts favour the later tokens, and sometimes propose one that the filters drop.
    drafts = targets[:-1] * np.linspace(0.1, 1, targets.shape[1]) ** 2
    drafts = 0.8 * drafts / drafts.sum(1, keepdims=True) + 0.2 / targets.shape[1]
    ids = np.stack([rng.choice(len(draft), count, p=draft) for draft in drafts], 1)
    if not has_probs:
        ids[:] = targets[:-1].argmax(1)
    lengths = np.arange(count) % (LONGEST + 3)  # every length, and mostly the longest
    ids[np.arange(LONGEST) >= lengths[:, None]] = -1
    mask = np.stack([some.bitmask() for some in shifted]) if form == "masked" else None
    rows, probs = (
        np.stack([some.row for some in shifted]),
        np.float32(drafts) if has_probs else None,
    )
    tokens, accepted = verified(
        device, rows, ids, probs, bitmask=mask, seed=seed, **example.settings
    )
    for place, target in enumerate(targets):
        if (accepted >= place).any():
            assert follows(tokens[accepted >= place, place], target)
    assert follows(tokens[lengths == 0, 0], targets[0])
    best = np.minimum(targets[0], drafts[0]).sum() if has_probs else targets[0].max()
    assert follows(np.int64(accepted[lengths > 0] > 0), np.array([1 - best, best]).clip(0))


@pytest.mark.parametrize("has_probs", [False, True])
def test_a_draft_may_share_the_seed_and_places_are_independent(device, has_probs):
    count, draft, target = repeats(20_000), np.float32([0.6, 0.3, 0.1]), np.float32([0.2, 0.3, 0.5])
    seeds = {"seed": device.array(np.arange(count)), "offset": 4, "softcap": 50}
    ids = device.numpy(nk.sample(device.array(np.log([draft] * count)), **seeds))[:, None]
    tokens, accepted = verified(
        device, np.log([target] * 2), ids, draft[None] if has_probs else None, **seeds
    )
    assert follows(tokens[:, 0], target)
    for token in range(3):
        assert follows(tokens[(accepted == 1) & (tokens[:, 0] == token), 1], target)
    assert not follows(ids[:, 0], target)


@pytest.mark.parametrize(("token", "chance"), [(0, 0.4 / 0.7), (1, 0.3 / 0.7), (2, 0)])
def test_acceptance_counts_all_of_the_token_that_crosses_top_p(device, token, chance):
    rows, ids = np.log([[0.4, 0.3, 0.2, 0.1]] * 2), np.full((repeats(5000), 1), token)
    _, accepted = verified(device, rows, ids, np.eye(4)[[token]], top_p=0.45, seed=0)
    assert follows(accepted, np.array([1 - chance, chance]))


@pytest.mark.parametrize("filters", [{}, {"top_k": 3}, {"top_p": 0.8}], ids=str)
@pytest.mark.parametrize(("vocabulary", "count"), [(5, 3000), (128_512, 1)])
def test_a_draft_that_leaves_nothing_falls_back_on_the_target(device, filters, vocabulary, count):
    """It gives every token more than the target does. One request's row is shared by threads."""
    rows, ids = np.full((2, vocabulary), -INF, np.float32), np.zeros((repeats(count), 1), int)
    rows[:, -4:] = np.log([0.4, 0.3, 0.2, 0.1])
    probs = np.ones((1, vocabulary), np.float32)
    results = [
        verified(device, rows, ids, probs, seed=seed, **filters) for seed in range(1 + 60 // count)
    ]
    tokens, accepted = map(np.concatenate, zip(*results, strict=True))
    assert not accepted.any()
    assert follows(tokens[:, 0], reference.distribution(rows[0], **filters))


@pytest.mark.parametrize("dtype", [None, *DTYPES])
@pytest.mark.parametrize("vocabulary", [70, 128_512])
def test_a_greedy_request_gives_the_greedy_text(device, dtype, vocabulary):
    rows = random_logits(5, vocabulary).astype(np.float16)
    text, probs = rows.argmax(1), dtype and np.full((4, vocabulary), 1 / vocabulary, dtype)
    for wrong in range(5):
        ids = text[None, :4] ^ (np.arange(4) == wrong)
        tokens, accepted = verified(device, rows, ids, probs, temperature=0)
        assert tokens[0, : wrong + 1].tolist() == text[: wrong + 1].tolist()
        assert accepted.tolist() == [wrong]


@pytest.mark.parametrize("has_probs", [False, True])
def test_settings_and_masks_go_by_request(device, has_probs):
    logits = device.array([[[1, 3, 2, -INF]] * 3] * 5, np.float32)
    ids = [[1, 1], [2, 1], [2, 2], [4, 1], [0, 0]]
    probs = device.array(np.eye(5, 4)[ids]) if has_probs else None
    keywords = {
        "temperature": [0, 1, 0, 0, 1],
        "top_k": [0, 1, 0, 0, 0],
        "bitmask": [[7], [7], [5], [7], [8]],
    }
    for _ in range(4):
        out = device.xp.zeros((5, 3), np.int64)
        tokens, accepted = verify_drafts(logits, ids, probs, **keywords, out=out)
        assert tokens is out
        assert tokens.tolist() == [[1, 1, 1], [1, -1, -1], [2, 2, 2], [1, -1, -1], [-1, -1, -1]]
        assert accepted.tolist() == [2, 0, 2, 0, 0]


@pytest.mark.parametrize("has_probs", [False, True])
@pytest.mark.parametrize("length", [0, 3])
def test_a_seeded_request_ignores_its_batch(device, has_probs, length):
    logits = device.array(random_logits(6, length + 1, 70_000))
    probs = nk.sampling.softmax(1.3 * logits[:, :-1])
    ids, seeds = nk.sample(probs, from_probs=True, seed=0), list(range(6))

    def results(part):
        drafts = ids[part], probs[part] if has_probs else None
        return [
            some.tolist()
            for some in verify_drafts(logits[part], *drafts, top_p=0.9, seed=seeds[part])
        ]

    tokens, accepted = results(slice(6))
    for at in range(6):
        assert results(slice(at, at + 1)) == [[tokens[at]], [accepted[at]]]
    assert results(slice(0)) == [[], []]


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("logits", [(2, 5), (2, 1)]),
        ("logits", [(2, 0, 5), (2, 0)]),
        ("draft_ids", [(2, 3, 5), (2, 3)]),
        ("draft_probs", [(2, 3, 5), (2, 2), (2, 2, 4)]),
    ],
)
def test_a_bad_shape_is_named(device, name, shapes):
    with pytest.raises(ValueError, match=f"^{name} has shape"):
        verify_drafts(*map(device.xp.zeros, shapes, [np.float32, np.int32, np.float32]))
