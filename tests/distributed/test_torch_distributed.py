"""Real process groups: three ranks with gloo, and one with NCCL."""

import contextlib
import datetime
import os
from concurrent.futures.process import BrokenProcessPool
from unittest import mock

import pytest

import numbakern as nk
from numbakern.distributed import ShardedEmbeddingCache, api
from tests.cache.caches import numbered_table
from tests.devices import Cpu, Cuda
from tests.distributed import workloads
from tests.distributed.ranks import Ranks
from tests.runtime.subprocesses import ROOT
from tests.sanitized import TOOL
from tests.test_docs import blocks_of, run

dist = pytest.importorskip("torch.distributed")
pytestmark = pytest.mark.skipif(bool(TOOL), reason="child processes would not be checked")


@pytest.fixture(scope="session")
def started():
    """Starting ranks takes seconds, so tests share them until one ends a rank."""
    groups = []
    yield groups
    for ranks in groups:
        ranks.close()


@pytest.fixture
def three(started, tmp_path_factory):
    if not started:
        started.append(Ranks("gloo", 3, tmp_path_factory.mktemp("ranks")))
    return started[0]


def _serve_requests(rank, device, library):
    import torch

    tables, arrays = workloads.whole_tables((12,) * 4), Cpu() if device == "cpu" else Cuda()
    convert, stream = (arrays.array, arrays.numpy), arrays.own_stream()
    if library == "torch":
        convert = (lambda array: torch.from_numpy(array).to(device), lambda t: t.cpu().numpy())
        stream = stream if device == "cpu" else torch.cuda.stream(torch.cuda.Stream())
    for share_out in (workloads.by_rows, workloads.by_table):
        local = share_out(tables, rank, dist.get_world_size())
        with mock.patch.object(api, "_FEWEST_TO_EXCHANGE", 1):
            cache = ShardedEmbeddingCache(
                local, device=device, feature_table_map=workloads.FEATURE_TABLES
            )
        with stream:
            workloads.check_random_requests(cache, tables, rank, *convert, calls=10)


@pytest.mark.parametrize("library", ["torch", "other"])
def test_three_ranks_get_what_the_whole_tables_give(three, device, torch, library):
    three.run(_serve_requests, device.name, library)


def _refuse_the_cpu(rank):
    with (
        mock.patch.object(api, "_FEWEST_TO_EXCHANGE", 1),
        pytest.raises(ValueError, match="expected a group with one for cpu"),
    ):
        ShardedEmbeddingCache([numbered_table(3)])


def test_one_rank_sends_itself_everything_through_nccl(cuda, torch, tmp_path):
    one = Ranks("nccl", 1, tmp_path)
    try:
        for library in ("torch", "other"):
            one.run(_serve_requests, "cuda", library)
        one.run(_refuse_the_cpu)
    finally:
        one.close()


def _ask_for_a_bad_index(rank):
    cache = ShardedEmbeddingCache([numbered_table(10)])
    with pytest.raises(IndexError) as caught:
        cache.lookup([(0, 1, 30)[rank]], [0, 1])
    return str(caught.value), cache.lookup([5, 16, 27], [0, 3]).tolist()


def test_a_bad_index_is_raised_on_every_rank_and_they_go_on(three):
    message = "indices[0] is 30; expected -1 or a row of table 0, which has 30"
    others = [(f"on rank 2, {message}", [[18]])] * 2
    assert three.run(_ask_for_a_bad_index) == [*others, (message, [[18]])]


def _count_bytes(rank):
    cache = ShardedEmbeddingCache([numbered_table(100, 8)])
    request = ([*range(300), 150], [0, 300, 300, 301]) if rank == 0 else ([], [0])
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        cache.lookup(*request)
    seen = sum(4 * (sum(call.args[3]) - call.args[3][rank]) for call in spy.call_args_list)
    return cache.stats().bytes_sent, seen


def test_only_indices_go_out_and_only_partial_sums_come_back(three):
    headers, partial_sum = 2 * 4 * (3 + 2), 8 * 4
    expected = [headers + 4 * (201 + 3), headers + 2 * partial_sum, headers + partial_sum]
    assert three.run(_count_bytes) == [(size, size) for size in expected]


def _serve_in_a_subgroup(rank):
    group = dist.new_group([1, 2])
    if rank == 0:
        with pytest.raises(ValueError, match="group leaves out this rank"):
            ShardedEmbeddingCache([numbered_table(10)], group=group)
        return None
    cache = ShardedEmbeddingCache([numbered_table(10 * rank)], group=group)
    return cache.local_rows(0), cache.lookup([9, 29], [0, 2]).tolist()


def test_a_group_may_be_some_of_the_ranks(three):
    assert three.run(_serve_in_a_subgroup) == [None, (range(10), [[28]]), (range(10, 30), [[28]])]


def _serve_from_files(rank, tables):
    return ShardedEmbeddingCache([tables[f"block {rank}"]]).lookup([1, 7], [0, 2]).tolist()


def test_blocks_reach_spawned_ranks_from_a_file(three, tmp_path):
    blocks = {
        f"block {rank}": workloads.block(numbered_table(9), 3 * rank, 3 * rank + 3)
        for rank in range(3)
    }
    nk.save_tables(tmp_path / "blocks.gguf", blocks)
    assert three.run(_serve_from_files, nk.load_tables(tmp_path / "blocks.gguf")) == [[[8]]] * 3


def _run_the_manuals_example(rank, folder):
    files, _, sharded = blocks_of(ROOT / "docs/serving.md")
    (folder / str(rank)).mkdir()
    with contextlib.chdir(folder / str(rank)), mock.patch.object(dist, "init_process_group"):
        return run([files, sharded])["pooled"][0, [0, -1]].tolist()


def test_the_manuals_example_runs(three, tmp_path):
    assert three.run(_run_the_manuals_example, tmp_path) == [[1, 2]] * 3


def _compile_a_model(rank):
    import torch

    cache = ShardedEmbeddingCache([numbered_table(10)])

    def model(ids):
        return cache.lookup(ids + 1, torch.tensor([0, 2])) * 2

    model = model if rank else torch.compile(model, backend="eager")  # which takes seconds
    return [model(torch.tensor([first, 25])).item() for first in (0, 1, 2)]


def test_a_compiled_model_may_call_it(three):
    assert three.run(_compile_a_model) == [[14, 16, 18]] * 3


def _lose_a_rank(rank, dies):
    group = dist.new_group()
    cache = ShardedEmbeddingCache([numbered_table(10)], group=group)
    assert cache.lookup([29], [0, 1]) == 9
    dist.barrier()
    if rank == 2:
        return os._exit(0) if dies else None
    group.set_timeout(datetime.timedelta(seconds=1))
    with pytest.raises(RuntimeError):
        cache.lookup([29], [0, 1])
    with pytest.raises(RuntimeError, match="an earlier call of this sharded cache was cut short"):
        cache.lookup([29], [0, 1])
    return "raised"


def test_a_rank_that_never_calls_is_an_error_on_the_others(three):
    assert three.run(_lose_a_rank, False) == ["raised", "raised", None]


def test_a_dead_rank_is_an_error_on_the_others(three, started):
    started.remove(three)
    try:
        *others, dead = three.start(_lose_a_rank, True)
        assert [future.result(600) for future in others] == ["raised"] * 2
        assert isinstance(dead.exception(600), BrokenProcessPool)
    finally:
        three.close()
