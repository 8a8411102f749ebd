"""What `jit` and `Kernel` capture and what they refuse. None of it depends on the device."""

import inspect
import math
import pickle
import runpy
import types

import numpy as np
import pytest

import devferry as dv
from devferry import lang as cuda
from support import ramp

BIG = np.zeros(10**5)
SMALL = np.zeros(3)
A_LIST = [1, 2]
PACKED = np.dtype([("flag", "u1"), ("x", "f4"), ("name", "U2")])
RECORDS = np.zeros(2, PACKED)
MASKED = np.ma.array([1, 2], mask=[0, 1])


def undecorated(x):
    return x


@dv.jit("f4(f4)", device=True)
def single(x):
    return x / 3


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("x = [1, 2]", "a list is not supported"),
        ("x = [v for v in a]", "a list comprehension"),
        ("x = {1: 2}", "a dict"),
        ("x = a[::0]", "must not be zero"),
        ("x = a[1.5:]", "a bound of a slice must be an integer"),
        ("x = a[..., ...]", "only one `...`"),
        ("a[1:] = a[:-1]", "these slices may overlap"),
        ("cuda.local.array(2, np.int8)[:] = SMALL", "shapes .* do not match"),
        ("a[0] = a", "which has fewer axes"),
        ("x = np.sin(a)", "cannot allocate the result of `sin`"),
        ("x, y = SMALL", "cannot unpack"),
        ("a.x = 1", "cannot assign to `a.x`"),
        ("x = a['x']", "float32 has no field `x`"),
        ("x = RECORDS[0].nothing", "has no attribute `nothing`"),
        ("x = RECORDS[0].name", "the field `name` has the type <U2"),
        ("a[0] = RECORDS[0]", "expected a number, not the record"),
        ("cuda.local.array(1, RECORDS.dtype)[0] = n", "cannot write int64 to the record"),
        ("cuda.atomic.add(cuda.shared.array(1, PACKED).x, 0, 1)", "needs an aligned field"),
        ("cuda.atomic.inc(a, 0, 1)", "works on uint32, uint64, not float32"),
        ("x = cuda.popc(a[0])", "takes an integer"),
        ("x = cuda.const.array_like(a)", "takes a captured NumPy array"),
        ("x = zip(a, a)", "can only be what a `for` loop runs over"),
        ("x = cuda.shfl_sync(1, n, 0)", "shfl_sync.* no warp operations"),
        ("x = cuda.laneid", "laneid.* no warp operations"),
        ("cuda.cg.this_grid().sync()", "no grid-wide barriers"),
        ("x = f'{n}'", "an f-string"),
        ("x = a @ a", "the `@` operator"),
        ("x = n in (1, 2)", "the `in` operator"),
        ("x, *y = 1, 2", "a starred expression"),
        ("raise ValueError", "`raise`"),
        ("assert n", "`assert`"),
        ("import os", "`import`"),
        ("del n", "`del`"),
        ("with a: pass", "`with`"),
        ("yield n", "`yield`"),
        ("print(n)", "`print` is not one of the functions"),
        ("x = np.zeros(3)", "`np.zeros` is not one of the functions"),
        ("x = math.nothing", "`math.nothing` does not exist"),
        ("x = undecorated(n)", r"jit\(device=True\)"),
        ("x = nowhere", "`nowhere` was not defined"),
        ("refused(a, n)", "cannot call itself: kernels have no recursion"),
        ("x = A_LIST[0]", "`A_LIST` is a list"),
        ("x = BIG[0]", "pass it as an argument"),
        ("SMALL[0] = 1", "a captured array is constant"),
        ("x = x + 1", "`x` is read before it is assigned"),
        ("for i in range(n): x += i", "`x` is read before it is assigned"),
        ("x = a if n else 1", "no one type"),
        ("x = np.uint64(n) if n else n", "may be uint64 or int64; cast one"),
        ("x = np.uint64(n) if n else -1", "may be uint64 or int64; cast one"),
        ("x = (np.uint64(n), np.int8(n))[n]", "may be uint64 or int8"),
        ("n += np.uint64(3)", "`n` would turn from int64 to float64"),
        ("n = max(n, np.uint64(n)) * 2", "`n` would turn from int64 to float64"),
        ("x = np.uint8(n) + (300 if n else 1)", "300 is out of bounds for uint8"),
        ("x = MASKED[1]", "`MASKED` is a masked array"),
        ("x = a + 1", r"`\+` takes numbers, not float32\[::1\] and int64"),
        ("x = a[0] & 1", "`&` is not defined for float32"),
        ("x = 1j < n", "`<` is not defined for complex128"),
        ("x = np.uint8(n) + 256", "256 is out of bounds for uint8"),
        ("x = n ** -1", "negative integer powers"),
        ("x = a[0.5]", "an index must be an integer"),
        ("x = a[np.uint64(n) % n]", "uint64 and a signed integer give; cast one"),
        ("x = a[0, 0]", "2 indices are too many"),
        ("x = a.shape[1]", "index 1 is out of range"),
        ("x = a.sum()", "no attribute `sum`"),
        ("a[0] = 1j", "cannot convert complex128 to float32"),
        ("x, y = 1, 2, 3", "cannot unpack a tuple of 3"),
        ("if a: pass", "has no truth value"),
        ("for x in n: pass", "a loop runs over"),
        ("for x in range(0, n, 0): pass", "must not be zero"),
        ("return n", "a kernel cannot return int64"),
        ("x = single(1j)", r"`single` takes f4\(f4\), not \(complex128\)"),
        ("x = single(lambda: n)", "an inner function cannot be an argument"),
        ("x = single()", "missing its argument `x`"),
        ("x = cuda.grid(n)", "must be a constant"),
        ("x = cuda.grid(4)", "takes 1, 2 or 3"),
        ("x = cuda.shared.array(n, np.int8)", "must be a constant"),
        ("x = cuda.shared.array((0, 2), np.int8)", "must be positive"),
        ("x = cuda.local.array(2, 5)", "must be a number type"),
        ("cuda.atomic.add(cuda.shared.array(2, np.int8), 0, 1)", "not int8"),
    ],
)
def test_code_outside_the_subset_is_named(statement, message):
    with pytest.raises(dv.CompileError, match=message) as caught:
        dv.jit("void(f4[::1], i8)")(f"def refused(a, n):\n    pass\n    {statement}\n")
    assert str(caught.value).startswith("<source text>:3: in refused: ")
    assert statement in str(caught.value)


def test_an_error_names_the_file_and_line_of_a_device_function():
    line = inspect.currentframe().f_lineno + 4

    @dv.jit(device=True)
    def helper(x):
        return {x}

    @dv.jit
    def kernel(a):
        a[0] = helper(a[0])

    with pytest.raises(dv.CompileError) as caught:
        kernel[1, 1](ramp(1))
    assert str(caught.value).splitlines() == [
        f"{__file__}:{line}: in helper: a set is not supported in a kernel",
        "    return {x}",
        "  called from kernel",
    ]


@pytest.mark.parametrize("space", ["shared", "local"])
def test_oversized_arrays_are_refused(space):
    with pytest.raises(dv.CompileError, match=f"{space} arrays take 80000 bytes"):
        dv.jit("void()")(f"def f():\n    {space}.array(10000, np.float64)[0] = 1")


def results_of(kernel, count, *arguments):
    out = np.zeros(count)
    with dv.using(device="cpu"):
        kernel[1, 1](out, *arguments)
    return out.tolist()


def test_constants_are_captured_at_decoration():
    settings, table, factor = types.SimpleNamespace(size=np.int8(5)), np.array([1.5, np.inf]), 2

    @dv.jit
    def kernel(out):
        out[0], out[1], out[2] = settings.size, table[0] * factor, table[len(out) - 2]

    settings.size, table[0], factor = 0, 0, 0
    assert results_of(kernel, 3) == [5, 3, math.inf]


def test_a_variable_holds_a_literal_strongly_and_widens_in_a_loop():
    @dv.jit
    def kernel(out, octets):
        total, narrow = 0, octets[0]
        for octet in octets:
            total += octet
            narrow = narrow + 0.5
        out[0], out[1], out[2] = total, narrow, octets[0] + (100 if total else 1)

    assert results_of(kernel, 3, np.array([200, 200], "u1")) == [400, 201, 44]


@pytest.mark.parametrize(
    "body",
    [
        "x = n\n    if n: x = big\n    out[0] = x",
        "x = 0\n    for i in range(n): x = big\n    out[0] = x",
        "x = 0\n    for i in range(n): x += big",
        "def f():\n        if n: return big\n        return -1\n    f()",
    ],
)
def test_uint64_never_merges_with_a_signed_integer_into_a_float(body):
    with pytest.raises(dv.CompileError, match=r"uint64.*cast one"):
        dv.jit("void(f8[:], u8, i8)")(f"def kernel(out, big, n):\n    {body}")


def test_uint64_merges_exactly_with_a_constant_that_fits():
    @dv.jit
    def kernel(out, big, n):
        x = 0
        if n:
            x = big
        out[0], out[1], out[2] = x % 10, (big if n else 0) % 10, (1, 2**63 + 1)[n] % 10
        out[3] = big + n

    assert results_of(kernel, 4, 2**63 + 1, 1) == [9, 9, 9, 2.0**63]


def test_a_choice_widens_for_a_literal_that_does_not_fit():
    @dv.jit
    def kernel(out, a, b, single):
        out[0] = a[0] if b else -1
        out[1] = a[0] if b else (300 if b == 0 else 2)
        out[2] = a[0] if b else -(1 if a[0] else 2)
        out[3] = a[1] or -1
        out[4] = (a[0], -1)[1 - b]
        out[5] = single if b else 1e300
        out[6] = (a[0] if b else 200) + a[0]

    arguments = np.array([200, 0], "u1"), 0, np.float32(1)
    assert results_of(kernel, 7, *arguments) == [-1, 300, -1, -1, -1, 1e300, 144]


def test_a_device_function_has_one_shared_array_of_each_shape_for_all_its_calls():
    kernel = dv.jit("""
        def cell(size, value):
            cells = shared.array(size, np.int64)
            if value:
                cells[size - 1] = value
            return cells[size - 1]

        def kernel(out, zero):
            cell(4000, 7), cell(2, 8)
            out[0], out[1], out[2] = cell(4000, 0), cell(4000, zero), cell(2, False)
    """)
    for each in (kernel, pickle.loads(pickle.dumps(kernel))):
        assert results_of(each, 3, 0) == [7, 7, 8]


MODULE = """
import math

def kernel(out, unused=0):
    out[0] = math.floor(1.5) + (lambda: 2)()

small = lambda x: x + 1
"""


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("kernel", "1.5", "2.5"),
        ("kernel", "floor", "ceil"),
        ("kernel", ") + (", ") - ("),
        ("kernel", ": 2", ": 2.0"),
        ("kernel", "import math", "def other(out):\n    pass\n"),
        ("kernel", "import math", "import ("),
        ("small", "x + 1", "x + 2"),
    ],
)
def test_a_file_that_changed_since_its_import_is_refused(tmp_path, name, old, new):
    path = tmp_path / "module.py"
    path.write_text(MODULE)
    function = runpy.run_path(path)[name]
    path.write_text(MODULE.replace(old, new))
    with pytest.raises(dv.CompileError, match=r"module\.py:\d+: .* has changed since"):
        dv.jit(function, device=True)


def test_a_change_elsewhere_in_the_file_does_no_harm(tmp_path):
    path = tmp_path / "module.py"
    path.write_text(MODULE)
    function = runpy.run_path(path)["kernel"]
    path.write_text(MODULE.replace("x + 1", "x + 2").replace("2)()", "2)()  # Three."))
    assert results_of(dv.jit(function), 1, 0) == [3]


def test_a_device_function_converts_to_its_signature():
    third = dv.jit(lambda x: x / 3, device=True)  # noqa: F841
    kernel = dv.jit("def kernel(out): out[0], out[1] = single(1), third(1)")
    assert results_of(kernel, 2) == [np.float32(1) / 3, 1 / 3]


def test_source_text_may_hold_imports_constants_and_helpers():
    kernel = dv.jit("""
        from math import sqrt as root
        SIZE = 16
        def größe(x): return root(x)
        def kernel(out):
            \"\"\"Text
        over lines.\"\"\"
            int = größe(SIZE)
            out[0] = int
    """)
    assert results_of(kernel, 1) == [4]


def test_source_text_leaves_the_callers_locals_alone():
    held = locals()
    dv.jit("def kernel(): pass")
    assert held["held"] is held


def test_each_type_and_layout_is_one_specialization():
    kernel = dv.jit("def kernel(out, a): out[0] = a[1, 0]")
    for a in (ramp(2, 2), ramp(2, 2) + 1, ramp(2, 2).T, ramp(2, 4)[:, ::2], ramp(2, 2) / 2):
        assert results_of(kernel, 1, a) == [a[1, 0]]
    assert sum(kernel.cache_info()) == 4


def test_several_signatures():
    kernel = dv.jit(["void(f8[:], i1)", "void(f8[:], f4)"])("def kernel(out, x): out[0] = x + x")
    assert results_of(kernel, 1, 100) == [-56]
    assert results_of(kernel, 1, 100.0) == [200]
    with pytest.raises(TypeError, match=r"int8\) or void\(float64\[:\], float32\)"):
        results_of(kernel, 1, 1j)


@pytest.mark.parametrize(
    ("types", "value"),
    [("i1 i4", 300), ("u8 i2", -1), ("i8 f8", 2**63), ("u1 f4", 256), ("f4 c16", 1e300)],
)
def test_a_signature_that_holds_the_number_is_preferred(types, value):
    declared = [f"void(f8[:], {each})" for each in types.split()]
    assert results_of(dv.jit(declared)("def f(out, x): out[0] = x.real"), 1, value) == [value]
    declared = [f"f8({each})" for each in types.split()]
    real = dv.jit(declared, device=True)("def real(x): return x.real")  # noqa: F841
    kernel = dv.jit(f"def f(out): x = {value}; out[0], out[1] = real(x), real({value})")
    assert results_of(kernel, 2) == [value, value]


def test_numbas_spellings_of_the_defaults():
    half = cuda.jit(device=True)("def half(x): return x / 2")  # noqa: F841
    out = np.zeros(1)
    cuda.jit("def kernel(out): out[0] = half(3)")[1, 1, 0, 0](out)
    assert out[0] == 1.5


def without_source():
    scope = {}
    exec("def hidden(a): pass", scope)
    return scope["hidden"]


def written(
    source="DV_KERNEL void f(DV_GLOBAL int* a) {}", name="f", signature="void(i4*)", **more
):
    return dv.Kernel(source, name, signature, **{"language": "portable"} | more)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dv.jit(without_source()), dv.CompileError, "Pass its source text"),
        (lambda: dv.jit("def f(a:"), dv.CompileError, "<source text>:1"),
        (lambda: dv.jit("print(1)\ndef f(a): pass"), dv.CompileError, "only imports"),
        (lambda: dv.jit("void(f4[:)")(undecorated), ValueError, "expected ']' at column 10"),
        (lambda: dv.jit("void(f4[:, ::1, :])")(undecorated), ValueError, "first or last axis"),
        (lambda: dv.jit("void(real)")(undecorated), TypeError, "no type 'real'"),
        (lambda: dv.jit("void(float8_e5m2[:])")(undecorated), TypeError, "cannot take float8"),
        (lambda: dv.jit("void(f4, f4)")(undecorated), TypeError, "takes 1 arguments"),
        (lambda: dv.jit("f4(f4)")(undecorated), TypeError, "a kernel returns void"),
        (lambda: dv.jit("void(const f4[:])")("def f(a): a[0] = 1"), dv.CompileError, "is const"),
        (lambda: dv.jit("def f(a): pass")[1, 1](1, 2), TypeError, "takes 1 arguments, not 2"),
        (lambda: dv.jit("def f(a): pass")[1, 1](np.zeros(1, "S2")), TypeError, "cannot take"),
        (lambda: dv.jit("def f(a): pass")(1), ValueError, "needs a launch size"),
        (lambda: dv.jit("def f(a): pass").forall(-1), ValueError, "-1 threads"),
        (lambda: dv.jit("def f(a): pass")[1, 1, 0, 49153], ValueError, "0 to 49152 bytes of dyn"),
        (lambda: dv.jit("def f(a): pass")[1, 1](MASKED), TypeError, "1 is a masked array"),
        (lambda: dv.jit("def f(a): pass")[1, 1](a=1), TypeError, "no keyword arguments"),
        (lambda: dv.vectorize(undecorated), TypeError, r"such as 'float64\(float64\)'"),
        (lambda: cuda.pinned_array, AttributeError, "use devferry.empty"),
        (lambda: cuda.guvectorize, AttributeError, "'guvectorize'; write a kernel"),
        (lambda: dv.guvectorize, AttributeError, "guvectorize"),
        (lambda: dv.jit(fastmaths=True), TypeError, "unexpected keyword argument 'fastmaths'"),
        (lambda: dv.jit(link=["other.cu"]), TypeError, "cannot link other code"),
        (lambda: cuda.int32[:, ::1, :], TypeError, "the first or the last one"),
        (lambda: dv.jit(cuda.void(str)), TypeError, "is not a type that"),
        (lambda: dv.jit("void({'a': real at 0} in 4 bytes)")(undecorated), ValueError, "a record"),
        (lambda: dv.jit(5), TypeError, "expected a signature"),
        (lambda: dv.jit(len), TypeError, "expected a Python function"),
        (lambda: dv.jit(device="cuda"), TypeError, "runs where its arrays are"),
        (lambda: single(1.0), TypeError, "only a kernel or ufunc can call"),
        (lambda: cuda.grid(1), RuntimeError, "only inside"),
        (lambda: written(language="metal"), ValueError, "not 'metal'"),
        (lambda: written(name="g"), ValueError, "no kernel named 'g'"),
        (lambda: written(name="f f"), ValueError, "C identifier"),
        (lambda: written(source=b"f"), TypeError, "source must be a string"),
        (lambda: written(signature="void(i4*, i4)"), ValueError, "1 parameters in its source"),
        (lambda: written(signature="void(i4[:])"), ValueError, r"write 'int32\*'"),
        (lambda: written("DV_KERNEL void f(DV_ARRAY(int, 2, a)) {}"), ValueError, "with 2 axes"),
        (lambda: written(signature="void(int*)"), TypeError, "NumPy's names"),
        (lambda: written()[1, None], TypeError, "forall"),
        (lambda: written()[1, 1](dv.Buffer(4)), TypeError, "a buffer counts as uint8"),
        (lambda: written("void f(__local int* a) {}"), ValueError, "declare it in the kernel"),
        (lambda: written("void f(local int* a) {}"), ValueError, "declare it in the kernel"),
        (lambda: dv.vectorize("f8(f8)")("def f(a): return a")(1, where=1), TypeError, "not where="),
    ],
)
def test_bad_definitions(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("declaration", "right", "wrong"),
    [
        ("__global const float* a", "float32*", "float64*"),
        ("float a", "float32", "int32"),
        ("float a", "float32", "float16"),
        ("int a", "int32", "bfloat16"),
        ("dv_f16 a", "float16", "float32"),
        ("dv_f16 a", "float16", "bfloat16"),
        ("dv_bf16* a", "bfloat16*", "float16*"),
        ("uint a", "uint32", "uint"),
        ("unsigned long int a", "uint64", "uint32"),
        ("short a[]", "int16*", "float32*"),
        ("DV_ARRAY(dv_f64, 1, a)", "float64[:]", "float32[:]"),
    ],
)
def test_a_signature_must_have_the_types_of_its_source(declaration, right, wrong):
    source = f"DV_KERNEL void f({declaration}) {{}}"
    written(source, signature=f"void({right})")
    with pytest.raises(ValueError, match=f"of the type .*: write {right.rstrip('*[:]')}"):
        written(source, signature=f"void({wrong})")


@pytest.mark.parametrize(
    ("prefix", "declaration", "parameter"),
    [
        ("", "uint* local", "int32*"),
        ("", "float* a", "complex64*"),
        ("", "float* a", "uint8*"),
        ("", "ushort* a", "float16*"),
        ("", "uint* a", "bfloat16*"),
        ("", "ushort a", "float16"),
        ("", "char* a", "float64*"),
        ("", "float4* a", "float32*"),
        ("#define float double\n", "float* a", "float64*"),
    ],
)
def test_types_that_may_differ_from_the_source(prefix, declaration, parameter):
    kernel = written(
        f"{prefix}DV_KERNEL void f({declaration}) {{}}", signature=f"void({parameter})"
    )
    assert kernel.cache_info().compiled == 0


def test_a_frame_too_large_for_a_thread_on_cpu_is_refused():
    kernel = written("DV_KERNEL void f(int* a) { volatile int big[1 << 20]; *a = big[*a]; }")
    with dv.using(device="cpu"), pytest.raises(dv.CompileError, match="frame size"):
        kernel[1, 1](ramp(1))
