import json

import pytest

from bench import page
from bench.reports import headlines
from bench.reports.runs import KeptRun


@pytest.fixture
def regenerate(tmp_path):
    """Regenerates a page from the runs `one`, of one family, and `two`, of two."""

    def trace(policy, share, miss_rate):
        return {
            "family": "cache",
            "device": "cpu",
            "case": f"trace, {policy}, {share}",
            "batch": 50,
            "details": {"miss rate": miss_rate},
        }

    results = [trace("lru", "1%", 0.75), trace("lru", "5%", 0.5), trace("lfu", "5%", 0.4)]
    head = {"versions": {"numba": "1.2"}, "hardware": {"cpu": {"name": "Z", "code_path": "AVX2"}}}
    (tmp_path / "results").mkdir()
    for name, more in (("one", []), ("two", [results[0] | {"family": "linear"}])):
        run = head | {"results": results + more}
        (tmp_path / "results" / f"{name}.json").write_text(json.dumps(run))

    def write(text):
        (tmp_path / "page.md").write_text(text)
        return page.regenerate(tmp_path / "page.md", tmp_path / "results")

    return write


@pytest.mark.parametrize("file", sorted(page.PAGES), ids=lambda file: file.name)
def test_a_page_agrees_with_the_kept_runs(file):
    text, plotted, _ = page.regenerate(file)
    assert text == file.read_text(encoding="utf-8"), "run python -m bench.page"
    assert all(run.image.is_file() for run in plotted)


def test_every_kept_run_is_on_a_page():
    text = "".join(file.read_text(encoding="utf-8") for file in page.PAGES)
    assert [run for run in page.RESULTS.glob("*.json") if f" {run.stem} -->" not in text] == []
    assert [name for name, _ in headlines.HEADLINES if f" {name} -->" not in text] == []


def test_a_block_without_its_run_is_emptied(regenerate):
    template = "A\n<!-- times later -->\n{}<!-- end -->\nB"
    assert regenerate(template.format("stale\n")) == (template.format(""), [], {"later"})


def test_a_headline_is_a_geometric_mean_that_names_a_loss(tmp_path):
    results = [
        {"family": "linear", "device": "cuda", "case": case, "batch": batch, "us": 4}
        | {"peer_us": peer_us, "peer_is_recorded": True}
        for case, batch, peer_us in [("a", 1, 1), ("b", 1, 4), ("c", 1, None), ("a", 2, 99)]
    ]
    hardware = {"cuda": {"name": "NVIDIA H200", "code_path": ""}}
    file = tmp_path / "run.json"
    file.write_text(json.dumps({"versions": {}, "hardware": hardware, "results": results}))
    row = headlines.row(KeptRun(file), "ggml", headlines.Headline("Work", "[abc]", [1]))
    assert row == ["Work", "H200", "ggml, recorded", "0.50x (slower)"]
    with pytest.raises(ValueError, match="no case with a peer"):
        headlines.row(KeptRun(file), "ggml", headlines.Headline("Work", "c"))


def test_blocks_are_replaced_and_prose_is_kept(regenerate):
    template = (
        "A\n<!-- setup one -->\n{}<!-- end -->\n\nB\n<!-- hit-rates one -->\n{}<!-- end -->\nC"
    )
    text, plotted, _ = regenerate(template.format("", "stale\n"))
    table = (
        "| Rows cached | 1% | 5% |\n|---|---|---|\n| LRU | 25.0% | 50.0% |\n| LFU |  | 60.0% |\n"
    )
    assert (text, plotted) == (template.format("Z (AVX2), with numba 1.2.\n", table), [])


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        (["setup one"], "and then 'end'"),
        (["setup one", "plot one", "end"], "and then 'end'"),
        (["end"], "a view and a run"),
        (["types one", "end"], "cache has no view 'types'"),
        (["times one", "end"], "no cases for the view 'times'"),
        (["setup two", "end"], "expected one family and device"),
    ],
)
def test_a_faulty_block_is_refused(regenerate, marks, message):
    with pytest.raises(ValueError, match=message):
        regenerate("".join(f"<!-- {mark} -->\nprose\n" for mark in marks))
