import json

import pytest

from bench import page


@pytest.fixture
def write_page(tmp_path):
    """Writes a page beside the runs `one`, of one family, and `two`, of two."""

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
        return tmp_path / "page.md"

    return write


def test_the_page_agrees_with_the_kept_runs():
    text, plotted = page.regenerate(page.PAGE)
    assert text == page.PAGE.read_text(encoding="utf-8"), "run python -m bench.page"
    assert plotted and all(run.file.with_suffix(".png").is_file() for run in plotted)


def test_blocks_are_replaced_and_prose_is_kept(write_page):
    template = (
        "A\n<!-- setup one -->\n{}<!-- end -->\n\nB\n<!-- hit-rates one -->\n{}<!-- end -->\nC"
    )
    text, plotted = page.regenerate(write_page(template.format("", "stale\n")))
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
def test_a_faulty_block_is_refused(write_page, marks, message):
    with pytest.raises(ValueError, match=message):
        page.regenerate(write_page("".join(f"<!-- {mark} -->\nprose\n" for mark in marks)))
