"""This version keeps every release's interface, and the comparison detects a break.

`test_docs.py` runs the releases' manuals, and `test_examples.py` builds their C++.
"""

import argparse
import json
import re

import pytest

import devferry as dv
import manual
from public_surface import breaks, describe, describe_command
from releases import RELEASES
from signatures import accepts, signatures_of
from support import ROOT
from write_release_fixtures import freeze


def surface_of(release):
    return json.loads((release / "surface.json").read_text())


@pytest.fixture(scope="module")
def first():
    return surface_of(ROOT / "tests" / "fixtures" / "releases" / "0.1.0")


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_every_released_name_and_signature_is_kept(release, tmp_path):
    assert breaks(surface_of(release), describe(tmp_path)) == []


def test_python_and_cpp_state_one_version_that_no_release_is_ahead_of():
    (python,) = re.findall(r'^version = "(.+)"', (ROOT / "pyproject.toml").read_text(), re.M)
    assert f"project(devferry VERSION {python} " in (ROOT / "CMakeLists.txt").read_text()
    current, *released = ([*map(int, v.split("."))] for v in [python, *(r.name for r in RELEASES)])
    assert max(released) <= current


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(x)", "(x, *, device=None, copy=None)"),
        ("(x)", "(x, y=1, *more, **keywords)"),
        ("(x)", "(x=None)"),
        ("(x, /)", "(renamed)"),
        ("(*, a, b=1)", "(*, b=1, a)"),
        ("(x, *, a=1)", "(x, a=1)"),
        ("(*shape)", "(*extents, order='C')"),
    ],
)
def test_a_signature_may_grow(old, new):
    assert accepts(new, old)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(x)", "(y)"),
        ("(x)", "(x, /)"),
        ("(x)", "(*, x)"),
        ("(x)", "(x, y)"),
        ("(x)", "(x, *, y)"),
        ("(x, y)", "(y, x)"),
        ("(x, y=1)", "(x)"),
        ("(x, y=1)", "(x, y)"),
        ("(x, y=1)", "(x, y=2)"),
        ("(x, y=1)", "(x, y=True)"),
        ("(x, y=1)", "(x, z=0, y=1)"),
        ("(x, y=1)", "(x, *, y=1)"),
        ("(x, /, *, a=1)", "(a=1)"),
        ("(*, a=1)", "(*, b=1)"),
        ("(*, a=1)", "(a=1, /)"),
        ("(*shape)", "(shape=())"),
        ("(*shape)", "(order='C', *shape)"),
        ("(**keywords)", "()"),
    ],
)
def test_a_signature_may_not_lose_a_call(old, new):
    assert not accepts(new, old)


def test_native_and_python_signatures_are_read_alike():
    class Plain:
        def __init__(self, spec: str) -> None: ...
        def get(self, out: object = None, *, queue=None): ...

    def zeros(shape, dtype=None, **placement): ...

    for native, plain in [
        (dv.Device, Plain),
        (dv.zeros(1, device="cpu").get, Plain("").get),
        (dv.zeros, zeros),
    ]:
        (old,) = signatures_of(plain)
        assert any(accepts(new, old) for new in signatures_of(native))
    assert signatures_of(zeros) == [
        "(shape, dtype=None, *, device=None, queue=None, allocator=None, kind=None)"
    ]


def test_a_function_may_move_to_python_and_gain_keywords(first, tmp_path, monkeypatch):
    monkeypatch.setattr(dv, "from_dlpack", lambda x, *, device=None, copy=None: x)
    monkeypatch.setattr(dv, "novelty", lambda required: None, raising=False)
    assert breaks(first, describe(tmp_path)) == []


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "reported"),
    [
        (dv, "explain", None, "devferry.explain is gone"),
        (dv, "view", lambda array: None, "devferry.view has lost '(x)'"),
        (dv, "FormatError", type("FormatError", (Exception,), {}), "has lost 'subclass of Error'"),
        (dv.lang.atomic, "cas", None, "devferry.lang.atomic.cas is gone"),
        (dv.Kernel, "forall", lambda self, n: None, "<jit kernel>.forall has lost"),
        (dv.Packed, "nbytes", lambda self: 0, "<Packed>.nbytes has lost 'attribute'"),
    ],
)
def test_a_break_is_found(owner, name, replacement, reported, first, tmp_path, monkeypatch):
    if replacement is None:
        monkeypatch.delattr(owner, name)
    else:
        monkeypatch.setattr(owner, name, replacement)
    assert reported in "\n".join(breaks(first, describe(tmp_path)))


def test_a_break_of_the_command_is_found():
    def command(name="bench", **flags):
        parser = argparse.ArgumentParser()
        inner = parser.add_subparsers().add_parser(name)
        for flag, options in flags.items():
            inner.add_argument(f"--{flag}", **options)
        return describe_command(parser)

    size = {"default": 64}
    released = command(size=size)
    assert breaks(released, command(size=size, more={})) == []
    for changed, reported in [
        (command("measure", size=size), "bench is gone"),
        (command(), "bench --size is gone"),
        (command(size={"default": 32}), "has lost 'by default 64'"),
        (command(size={"action": "store_true"}), "has lost 'takes 1'"),
        (command(size=size, more={"required": True}), "--more is newly required"),
    ]:
        assert reported in "\n".join(breaks(released, changed))


def test_a_frozen_page_runs_as_well_once_it_differs(tmp_path):
    release, declarations = tmp_path / "9.0.0", tmp_path / "declarations.cpp"
    declarations.write_text("int main() {}\n")
    freeze(release, declarations)
    assert breaks(surface_of(release), describe(tmp_path)) == []
    assert manual.programs([release]) == manual.programs([])
    with pytest.raises(FileExistsError):
        freeze(release, declarations)

    (release / "manual/README.md.frozen").write_text("```python\n1\n```\n\n```text\n2\n```\n")
    (program,) = manual.programs([release]).keys() - manual.programs([])
    with pytest.raises(AssertionError, match=r"README\.md shows\n2"):
        program.check(tmp_path)
