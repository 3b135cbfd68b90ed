"""`EmbeddingBagCollection` against TorchRec's own."""

import copy
import io
import pickle

import numpy as np
import pytest

import numbakern as nk
from numbakern.cache import row_types
from tests.cache.caches import numbered_table
from tests.runtime.subprocesses import ROOT
from tests.test_docs import blocks_of, run

torchrec = pytest.importorskip("torchrec")
import torch  # noqa: E402
from torchrec import KeyedJaggedTensor  # noqa: E402

from numbakern.torch import EmbeddingBagCollection  # noqa: E402

#: Not in the order of their tables, and one of them reads two.
FEATURES = {"clicked": "films", "user": "users", "bought": ["films", "shops"], "seen": "films"}
SHAPES = {"users": (50, 8), "films": (70, 24), "shops": (70, 4)}
IN_ORDER = ["user", "clicked", "bought", "seen"]


def theirs_for(features, means=(), is_weighted=False):
    torch.manual_seed(0)
    configs = [
        torchrec.EmbeddingBagConfig(
            name=name,
            num_embeddings=rows,
            embedding_dim=dim,
            feature_names=[f for f, read in features.items() if name == read or name in list(read)],
            pooling=torchrec.PoolingType["MEAN" if name in means else "SUM"],
        )
        for name, (rows, dim) in SHAPES.items()
        if name != "shops" or "shops" in features["bought"]
    ]
    return torchrec.EmbeddingBagCollection(configs, is_weighted)


def tables_of(theirs):
    bags = theirs.embedding_bags.items()
    return {name: nk.EmbeddingTable.from_float(bag.weight.detach(), "fp32") for name, bag in bags}


def draw(keys, batch, dtype=torch.int64):
    lengths = torch.randint(0, 5, (len(keys) * batch,), dtype=torch.int32)
    values = torch.randint(0, 50, (int(lengths.sum()),), dtype=dtype)
    features = KeyedJaggedTensor(keys, values, torch.randn(len(values)), lengths)
    features.offsets()  # which a CPU build of FBGEMM could not work out on a GPU
    return features


def one_bag_each(**bags):
    values, lengths = [i for bag in bags.values() for i in bag], list(map(len, bags.values()))
    return KeyedJaggedTensor(list(bags), torch.tensor(values), lengths=torch.tensor(lengths))


def assert_same(ours, theirs):
    assert isinstance(ours, torchrec.KeyedTensor)
    assert (ours.keys(), ours.length_per_key()) == (theirs.keys(), theirs.length_per_key())
    torch.testing.assert_close(ours.values().cpu(), theirs.values(), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("features", [FEATURES, FEATURES | {"bought": "films"}])
@pytest.mark.parametrize(("means", "is_weighted"), [((), False), ((), True), (["films"], False)])
def test_it_gives_what_torchrec_gives(device, torch, features, means, is_weighted):
    theirs, pooling = theirs_for(features, means, is_weighted), dict.fromkeys(means, "mean")
    ours = EmbeddingBagCollection(
        tables_of(theirs), features, pooling=pooling, is_weighted=is_weighted, device=device.name
    )
    for keys in (IN_ORDER, ["seen", "unknown", "bought", "user", "clicked", "other"]):
        for batch, dtype in (
            (3, torch.int64),
            (1, torch.int64),
            (40, torch.int64),
            (7, torch.int32),
        ):
            request = draw(keys, batch, dtype)
            assert_same(ours(request.to(torch.device(device.name))), theirs(request))
        assert ours(draw(keys, 0).to(torch.device(device.name))).values().shape[0] == 0


@pytest.mark.parametrize(("dtype", "row_type"), [(torch.qint8, "int8"), (torch.quint4x2, "int4")])
def test_it_serves_the_bytes_of_torchrecs_quantized_module(dtype, row_type):
    features = FEATURES | {"bought": "films"}
    floats, observer = (
        theirs_for(features, ["users", "films"]),
        torch.quantization.PlaceholderObserver,
    )
    floats.qconfig = torch.quantization.QConfig(
        observer.with_args(dtype=torch.float32), observer.with_args(dtype=dtype)
    )
    theirs = torchrec.quant.EmbeddingBagCollection.from_float(floats)
    tables = {
        name: nk.EmbeddingTable(getattr(bag.weight, "elem", bag.weight), row_type, SHAPES[name][1])
        for name, bag in theirs.embedding_bags.items()
    }
    request = draw(IN_ORDER[::-1], 9)
    assert_same(EmbeddingBagCollection(tables, features, pooling="mean")(request), theirs(request))


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pooled = run(blocks_of(ROOT / "docs/serving.md")[:2])["pooled"]
    assert pooled["bought"][:, 0].tolist() == [1, 0]


def test_features_may_come_as_offsets_or_with_a_batch_size_for_each():
    ours = EmbeddingBagCollection({"t": numbered_table(9)}, {"a": "t", "b": "t"})
    values, offsets = torch.tensor([1, 2, 3, 4, 5]), torch.tensor([0, 1, 3, 4, 5])
    for keys, strides, expected in (
        (["b", "a"], None, [[4, 1], [5, 5]]),
        (["a", "b"], [[2], [2]], [[1, 4], [5, 5]]),
        (["b", "unused", "a"], [[1], [2], [1]], [[5, 1]]),
    ):
        request = KeyedJaggedTensor(keys, values, offsets=offsets, stride_per_key_per_rank=strides)
        assert ours(request).values().tolist() == expected


def test_bad_features_are_refused_by_name():
    ours = EmbeddingBagCollection({"t": numbered_table(9)}, {"a": "t", "b": "t"})
    values, lengths = torch.tensor([1, 2, 3, 4]), torch.tensor([1, 1, 1, 1])
    for keys in (["a", "b"], ["b", "a"]):
        strides = [[3], [1]] if keys[0] == "a" else [[1], [3]]
        unequal = KeyedJaggedTensor(keys, values, lengths=lengths, stride_per_key_per_rank=strides)
        with pytest.raises(ValueError, match="feature 'b' has a batch of 1, and 'a' one of 3"):
            ours(unequal)
        with pytest.raises(ValueError, match=r"offsets\[\d\] is"):
            ours(KeyedJaggedTensor(keys, values, lengths=lengths * 1000))
    repeats = ["a", "b"], torch.zeros(2, 5, dtype=torch.int64)
    with pytest.raises(ValueError, match="inverse_indices"):
        ours(KeyedJaggedTensor(["a", "b"], values, lengths=lengths, inverse_indices=repeats))
    with pytest.raises(ValueError, match=r"keys \['a', 'c'\]; expected \['b'\] too"):
        ours(one_bag_each(a=[1], c=[2]))
    with pytest.raises(IndexError, match="is 9"):
        ours(one_bag_each(a=[1], b=[9]))
    with pytest.raises(TypeError, match="expected a KeyedJaggedTensor"):
        ours({"a": values})
    with pytest.raises(ValueError, match="features has no weights"):
        EmbeddingBagCollection(ours.tables, {"a": "t"}, is_weighted=True)(one_bag_each(a=[1]))


@pytest.mark.parametrize(
    ("features", "options", "error", "message"),
    [
        ({"a": "u"}, {}, ValueError, r"feature 'a' reads table 'u'; expected one of \['t'\]"),
        ({}, {}, ValueError, "features is empty"),
        (["a"], {}, TypeError, "features is of type list"),
        ({"a": []}, {}, TypeError, r"features maps 'a' to \[\]"),
        ({"a": "t"}, {"pooling": "none"}, ValueError, "pooling is 'none'"),
        ({"a": "t"}, {"pooling": {"a": "mean"}}, ValueError, "pooling names table 'a'"),
        ({"a": "t"}, {"placement": ["cache"] * 2}, ValueError, "placement has 2 entries"),
        ({"a": "t"}, {"feature_table_map": [0]}, TypeError, "feature_table_map is given"),
        ({"a": "t"}, {"output_dtype": torch.int8}, TypeError, "output_dtype is torch.int8"),
    ],
)
def test_bad_options_are_refused(features, options, error, message):
    with pytest.raises(error, match=message):
        EmbeddingBagCollection({"t": numbered_table(9)}, features, **options)


def test_on_the_cpu_only_mapped_tables_are_cached(tmp_path):
    nk.save_tables(tmp_path / "tables.gguf", dict.fromkeys(["disk", "unused"], numbered_table(9)))
    tables = nk.load_tables(tmp_path / "tables.gguf") | {"ram": numbered_table(9)}
    features, request = {"a": "ram", "b": "disk"}, one_bag_each(a=[1], b=[2, 3])
    for placement, misses in ((None, 2), ("cache", 3), ({"disk": "device"}, 0)):
        ours = EmbeddingBagCollection(tables, features, placement=placement)
        assert ours(request)["b"].item() == 5 and ours.cache.stats().misses == misses
    assert list(ours.tables) == ["disk", "ram"]


def test_options_and_prefetching_reach_the_cache():
    options = {"index_remapping": {"t": [8, -1, 3]}, "on_bad_input": "skip", "placement": "cache"}
    ours = EmbeddingBagCollection(
        {"t": numbered_table(9)}, {"a": "t"}, output_dtype=torch.bfloat16, **options
    )
    ours.prefetch(request := one_bag_each(a=[0, 1, 2, 3]))
    pooled, stats = ours(request).values(), ours.cache.stats()
    assert (pooled.item(), pooled.dtype, stats.hits, stats.bad_inputs) == (11, torch.bfloat16, 2, 1)


def test_a_compiled_model_may_hold_it():
    ours = EmbeddingBagCollection({"t": numbered_table(9)}, {"a": "t", "b": "t"})
    model = torch.compile(lambda features: ours(features).values() * 2, backend="eager")
    for row in range(3):
        assert model(one_bag_each(b=[row, 5], a=[1])).tolist() == [[2, 2 * row + 10]]


def test_it_moves_with_its_model(cuda, torch):
    model = torch.nn.Sequential(EmbeddingBagCollection({"t": numbered_table(9)}, {"a": "t"}))
    request = one_bag_each(a=[1, 8])
    request.offsets()
    pooled = model.cuda()(request.to(torch.device("cuda"))).values()
    assert pooled.is_cuda and pooled.item() == 9 and model[0].cache.stats().misses == 2
    assert model.cpu()(request).values().item() == 9 and model[0].cache.nbytes == 0


def test_copies_and_conversions_keep_it_working(tmp_path):
    nk.save_tables(tmp_path / "tables.gguf", {"t": numbered_table(100_000)})
    ours = EmbeddingBagCollection(nk.load_tables(tmp_path / "tables.gguf"), {"a": "t"})
    cache, pickled = ours.cache, pickle.dumps(ours)
    assert len(pickled) < 5000 and ours.half().to("cpu").share_memory().cache is cache
    with pytest.raises(ValueError, match="device is 'meta'"):
        ours.to("meta")
    ours.load_state_dict(ours.state_dict())
    assert isinstance(ours.tables["t"].data, np.memmap)
    for module in (ours, copy.deepcopy(ours), pickle.loads(pickled)):
        assert module(one_bag_each(a=[1, 99_998])).values().item() == 99_999


def blank_model(dim=1):
    table = nk.EmbeddingTable.from_float(np.zeros((2, dim)), "fp16")
    return torch.nn.Sequential(EmbeddingBagCollection({"t": table}, {"a": "t"}))


@pytest.mark.parametrize("row_type", row_types.BITS)
@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_carries_tables_and_pruning_maps(row_type, assign):
    table = nk.EmbeddingTable.from_float(np.float32([[1], [2], [8]]), row_type)
    saved = EmbeddingBagCollection({"t": table}, {"a": "t"}, index_remapping={"t": [2, -1, 0, 1]})
    torch.save(torch.nn.Sequential(saved).state_dict(), file := io.BytesIO())
    state, model = torch.load(io.BytesIO(file.getvalue())), blank_model()
    old = model[0].tables["t"]
    model.load_state_dict(state, assign=assign)
    assert model(one_bag_each(a=[0, 1, 3])).values().item() == 10 and not old.data.any()
    is_shared = np.shares_memory(model[0].tables["t"].data, state["0.embedding_bags.t.weight"])
    assert is_shared == assign


def state_of_version_1():
    """Every later release must load this."""
    return {
        "0.embedding_bags.t.weight": torch.tensor([[0, 0x38, 0, 0xBC, 0x21, 0xF3]]).byte(),
        "0.embedding_bags.t.weight_format": torch.tensor([1, 3, 4]),
        "0.embedding_bags.t.index_remapping": torch.tensor([-1, 0], dtype=torch.int32),
    }


def test_a_state_dict_of_version_1_loads():
    model = blank_model(4)
    model.load_state_dict(state_of_version_1())
    assert model(one_bag_each(a=[0, 1])).values().tolist() == [[-0.5, 0, 0.5, 6.5]]
    for number, row_type in enumerate(["fp32", "fp16", "int8", "int4", "int2", "fp8", "int8_f32"]):
        table = nk.EmbeddingTable.from_float(np.ones((1, 4)), row_type)
        state = EmbeddingBagCollection({"t": table}, {"a": "t"}).state_dict()
        assert state["embedding_bags.t.weight_format"].tolist() == [1, number, 4]


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("weight_format", torch.tensor([2, 3, 4]), "expected version 1"),
        ("weight_format", torch.tensor([1, 3, 2]), "and dim 4"),
        ("weight_format", None, "weight_format is None"),
        ("weight", torch.zeros(1, 6), "dtype float32; expected uint8"),
        ("weight", None, "Missing key"),
        ("index_remapping", torch.tensor([1]), "is 1; expected -1 or a row"),
    ],
)
def test_a_bad_state_dict_changes_nothing(part, value, message):
    model, state = blank_model(4), state_of_version_1() | {f"0.embedding_bags.t.{part}": value}
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict({key: some for key, some in state.items() if some is not None})
    assert model(one_bag_each(a=[0, 1])).values().tolist() == [[0] * 4]
