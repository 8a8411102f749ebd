"""The code in the README, docs/ and each release's manual runs, and what the docs name exists."""

import re

import pytest

import devferry as dv
from manual import PAGES, blocks, programs
from support import ROOT

# The tests in backends/sycl run sycl.md, because it needs Intel's packages.
PROGRAMS = {program: label for program, label in programs().items() if program.page != "sycl.md"}
assert PROGRAMS  # pytest would skip a test that has no parameters.


@pytest.mark.parametrize("program", PROGRAMS, ids=PROGRAMS.values())
def test_python_blocks_run_and_print_the_text_blocks(program, tmp_path):
    program.check(tmp_path)


@pytest.mark.parametrize(("language", "pattern"), [("cpp", "*.cpp"), ("cmake", "CMakeLists.txt")])
def test_cpp_blocks_quote_the_examples_that_are_built(language, pattern):
    files = (ROOT / "examples" / "cpp").glob(pattern)
    source = " ".join(word for file in files for word in file.read_text().split())
    quoted = blocks((ROOT / "docs" / "cpp.md").read_text(), language)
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
    link = re.compile(r"\[[^\]]+\]\(([\w./-]+\.\w+)[#)]")
    links = [(page, target) for page in PAGES for target in link.findall(page.read_text())]
    assert links
    for page, target in links:
        assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_every_public_name_is_documented():
    text = "\n".join(page.read_text() for page in PAGES)
    assert [name for name in dv.__all__ if not re.search(rf"[`.]{name}\b", text)] == []
