"""The code in the README, the docs and the docstrings runs."""

import doctest
import re
import runpy

import numpy as np
import pytest

import numbakern as nk
from numbakern.runtime.jit.cuda import link
from tests.runtime.subprocesses import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def needs_a_gpu(block):
    return '"cuda"' in block


def run(blocks):
    """As one program, whose names come back."""
    scope = {"__name__": "__main__"}
    for block in blocks:
        exec(block, scope)
    return scope


#: The tests of other pages' subjects run those, with the files and packages that they need.
RUNNABLE = [ROOT / "README.md"] + [
    ROOT / "docs" / f"{name}.md" for name in ("arrays", "sampling", "linear", "cache")
]


@pytest.mark.parametrize(
    "page", [page for page in RUNNABLE if not all(map(needs_a_gpu, blocks_of(page)))], ids=name_of
)
def test_a_page_runs(page):
    run(block for block in blocks_of(page) if not needs_a_gpu(block))


@pytest.mark.parametrize(
    "page", [page for page in RUNNABLE if any(map(needs_a_gpu, blocks_of(page)))], ids=name_of
)
def test_a_page_runs_with_its_gpu_blocks(page, cuda, torch):
    run(blocks_of(page))


@pytest.fixture(scope="module")
def worked_example():
    return run(blocks_of(ROOT / "docs" / "kernels.md"))


def test_the_worked_kernel_gives_norms(worked_example, device):
    rng = np.random.default_rng(0)
    for shape in [(3, 5), (1, 16), (40, 1000), (7, 131), (0, 4), (2, 0), (300, 129)]:
        x = rng.standard_normal(shape, np.float32)
        norms = device.numpy(worked_example["row_norms"](device.array(x)))
        np.testing.assert_allclose(norms, np.linalg.norm(x.astype(float), axis=1), rtol=1e-5)


@pytest.mark.compiles_cuda
def test_the_worked_kernel_compiles_for_a_gpu(worked_example):
    assert link(worked_example["norms_on_gpu"].ptx((9, 0)), (9, 0))[0].startswith(b"\x7fELF")


def test_the_api_reference_has_the_docstrings():
    pytest.importorskip("transformers")
    generator = runpy.run_path(str(ROOT / "docs" / "generate_api.py"))
    written = generator["PAGE"].read_text(encoding="utf-8")
    assert written == generator["text"](), "run python docs/generate_api.py"


@pytest.mark.parametrize("name", ["sample", "quantized_linear", "EmbeddingCache"])
def test_a_docstring_runs(name):
    example = doctest.DocTestParser().get_doctest(
        getattr(nk, name).__doc__, vars(nk) | {"np": np}, name, None, 0
    )
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_page_links_to_files_and_headings_that_exist(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
