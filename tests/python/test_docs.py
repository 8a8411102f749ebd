"""The code in the README and docs/ runs, and what they name exists."""

import re
import sys

import pytest
from raw_cuda import DOUBLE_FOLDER

import devferry as dv
from support import ROOT, run

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    return [pytest.param(page, id=page.name) for page in PAGES if blocks(page, language)]


# The tests in sycl_backend run that page, because it needs Intel's packages.
@pytest.mark.parametrize("page", [each for each in pages_with("python") if each.id != "sycl.md"])
def test_python_blocks_run_and_print_the_text_blocks(page, tmp_path):
    """A page's blocks make one script. A `text` block right after one is what that one prints."""
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks(page, "python")))
    env = {"LD_LIBRARY_PATH": str(DOUBLE_FOLDER)} if page.name == "cuda.md" else {}
    printed = run(sys.executable, "-W", "error", script, cwd=tmp_path, env=env)
    pairs = r"^```python\n[^`]*^```\n\n```text\n([^`]*)^```$"
    for shown in re.findall(pairs, page.read_text(), re.MULTILINE):
        assert shown in printed


@pytest.mark.parametrize(("language", "pattern"), [("cpp", "*.cpp"), ("cmake", "CMakeLists.txt")])
def test_cpp_blocks_quote_the_examples_that_are_built(language, pattern):
    files = (ROOT / "examples" / "cpp").glob(pattern)
    source = " ".join(word for file in files for word in file.read_text().split())
    quoted = blocks(ROOT / "docs" / "cpp.md", language)
    assert quoted
    for block in quoted:
        assert " ".join(block.split()) in source


def test_make_targets_exist():
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    text = "\n".join(page.read_text() for page in PAGES)
    assert (
        {"demo", "test"} <= set(re.findall(r"(?:^|`)make ([\w-]+)", text, re.MULTILINE)) <= targets
    )


def test_links_lead_to_files():
    for page in PAGES:
        for target in re.findall(r"\[[^\]]+\]\(([\w./-]+\.\w+)[#)]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_every_public_name_is_documented():
    text = "\n".join(page.read_text() for page in PAGES)
    assert [name for name in dv.__all__ if not re.search(rf"[`.]{name}\b", text)] == []
