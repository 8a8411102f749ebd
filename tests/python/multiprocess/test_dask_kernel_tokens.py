"""A kernel's Dask token depends on what it computes, and not on how it has been used."""

import functools
import pickle
from pathlib import Path

from dask.base import tokenize

import devferry as dv
from kernel_samples import check_travellers, travellers
from pickle_samples import LabelledArray
from support import HELPERS, run_python


def tokens(things):
    holders = {
        "nested": [{"all": tuple(things.values())}],
        "partial": functools.partial(things["ufunc"], 1),
        "method": things["inferred"].forall,
        "packed": dv.pack(things),
        "state": LabelledArray(things["inferred"], 0, "u1", device="cpu"),
    }
    return {
        name: tokenize(thing, ensure_deterministic=True)
        for name, thing in (things | holders).items()
    }


def test_launches_and_pickles_leave_tokens_alone(device):
    things = travellers()
    before = tokens(things)
    check_travellers(things, device)
    assert tokens(things) == before
    for name, thing in pickle.loads(pickle.dumps(things)).items():
        assert tokenize(thing) == before[name]
    assert tokenize(things["inferred"][5, 8, dv.Queue(device)]) == before["configured"]


def test_another_process_agrees():
    code = """
        from kernel_samples import travellers
        from dask.base import tokenize
        print(tokenize(travellers()), tokenize(dv.pack(travellers())))
    """
    printed = run_python(code, cwd=HELPERS, env={"PYTHONHASHSEED": "1"})
    assert printed.split() == [tokenize(travellers()), tokenize(dv.pack(travellers()))]


def test_where_the_source_stands_does_not_count(tmp_path):
    def defined_in(path: Path, blank_lines):
        path.write_text("\n" * blank_lines + "def store(a):\n    a[0] = 7\n")
        exec(compile(path.read_text(), path, "exec"), names := {})
        return dv.jit(names["store"])

    assert tokenize(defined_in(tmp_path / "a.py", 0)) == tokenize(defined_in(tmp_path / "b.py", 3))


def test_kernels_that_differ():
    def written(value=1, name="f", signature="void(int32*)", language="opencl", options=()):
        source = "".join(f"__kernel void {f}(__global int* a) {{ *a = {value}; }}" for f in "fg")
        return dv.Kernel(source, name, signature, language=language, options=options)

    store, double = "def f(a): a[0] = 1", "def f(x): return 2 * x"
    kernel = dv.jit(store)
    different = [
        *(kernel, dv.jit(store.replace("1", "2")), dv.jit(store, boundscheck=True)),
        *(dv.jit(store, device=True), dv.jit("void(int32[:])")(store)),
        *(dv.jit(f"N = {value}\ndef f(a): a[0] = N") for value in (1, 2, 1.0)),
        *(dv.jit(f"def g(): return {value}\ndef f(a): a[0] = g()") for value in (1, 2)),
        *(kernel[1, 2], kernel[2, 1], kernel.forall(2), kernel.forall(3), written()[1, 2]),
        *(dv.vectorize(f"{name}({name})")(double) for name in ("int32", "int64")),
        dv.vectorize("int32(int32)", target="cpu")(double),
        *(written(), written(2), written(name="g"), written(signature="void(out int32*)")),
        *(written(language="portable"), written(options="-DX")),
    ]
    different += [dv.pack([each, step]) for each in different for step in (1, 2)]
    different += [dv.pack(b"DVPYKERN" + tail) for tail in (b"a", b"b")]
    assert len(set(map(tokenize, different))) == len(different)
