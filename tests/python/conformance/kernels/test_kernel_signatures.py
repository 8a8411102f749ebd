"""Type objects, Numba's options, and arguments other than plain numbers and arrays."""

import collections
import enum
import pickle

import ml_dtypes
import numpy as np
import pytest

import devferry as dv
from devferry import lang as cuda
from devferry.lang import types
from support import ramp, run_python, stall

Point = collections.namedtuple("Point", "x größe")
RECORD = np.dtype([("a", "i2"), ("b", "f8", 2)])


class Color(enum.Enum):
    red = 1
    green = 2


class Other(enum.Enum):
    red = 1


class Size(enum.IntEnum):
    big = 500


@pytest.fixture(params=["ours", "numba", "numba.cuda"])
def t(request):
    if request.param == "ours":
        return types
    import numba.cuda

    return numba.types if request.param == "numba" else numba.cuda.types


def test_type_objects_in_signatures_and_in_kernels(t):
    @cuda.jit(t.UniTuple(t.float32, 2)(t.int32, t.Tuple([t.float64, t.boolean])), device=True)
    def split(n, pair):
        return n / 3, pair[0] * pair[1]

    def body(out, n):
        scratch = cuda.local.array(2, t.uint8)
        scratch[0] = t.int16(n + 0.75)
        out[0, 0], out[0, 1] = split(scratch[0], (n, True))

    for signature in (t.void(t.float64[:, ::1], t.intp), (t.Array(t.float64, 2, "A"), t.int16)):
        for declared in (signature, [signature], (signature,)):
            kernel, out = pickle.loads(pickle.dumps(cuda.jit(declared)(body))), np.zeros((1, 2))
            with dv.using(device="cpu"):
                kernel[1, 1](out, 257)
                with pytest.raises(TypeError, match="was called as"):
                    kernel[1, 1](out.astype("f4"), 257)
            assert out.tolist() == [[np.float32(1 / 3), 257]]
    assert dv.vectorize([t.float32(t.int8)], fastmath=True)(lambda x: x / 2)(np.int8(3)) == 1.5


def test_numbas_records_and_read_only_arrays():
    import numba

    def body(out, record, a):
        out[0] = record.b[1] + a[0]

    readonly = numba.types.Array(numba.int32, 1, "C", readonly=True)
    kernel = cuda.jit((numba.float64[:], numba.from_dtype(RECORD), readonly))(body)
    out = np.zeros(1)
    kernel[1, 1](out, np.ones(1, RECORD)[0], ramp(2) + 5)
    assert out[0] == 6


def test_our_types_serve_outside_kernels_and_need_no_numba():
    assert dv.empty(1, cuda.bfloat16).dtype == ml_dtypes.bfloat16
    assert np.dtype(cuda.from_dtype(RECORD)) == RECORD
    assert type(cuda.float32(2)) is np.float32
    code = """
from devferry.lang import float32, jit, random, void
jit(void(float32[::1]), inline=True)("def f(a): a[0] = float32(1)")
print("numba" in sys.modules)
"""
    assert run_python(code).strip() == "False"


def test_hints_change_nothing():
    source = "def f(a): a[0] = a[0] * a[0] + 1"
    hints = {"fastmath": True, "cache": True, "debug": True, "opt": False, "lineinfo": True}
    hints |= {"inline": "always", "max_registers": 32, "launch_bounds": 128, "link": []}
    plain, hinted = (cuda.jit("void(f4[:])", **each)(source) for each in ({}, hints))
    assert pickle.dumps(plain) == pickle.dumps(hinted)


def test_a_string_may_spell_numbas_tuples():
    out = np.zeros(1)
    cuda.jit("void(f8[:], UniTuple(i4, 2))")("def f(out, t): out[0] = t[1]")[1, 1](out, (1, 2))
    assert out[0] == 2


@cuda.jit
def unpack(out, arrays, point, nested, optional):
    for i, (a, b) in enumerate(zip(arrays[0], arrays[-1]), start=1):  # noqa: B905
        out[0] += i * a * b
    for array in arrays:
        array[0] = -1
    out[1] = (
        point.x + point.größe[1] + len(nested) + len(nested[0]) + max(*nested[1], -9).bit_count()
    )
    out[2] = (nested[1][0] if optional is None else optional) + (
        point[:1] + point.größe == (0.5, *point[1])
    )


def test_tuples_as_arguments(device):
    kernel = pickle.loads(pickle.dumps(unpack))
    for nested, optional, expected in [
        (((), (5, 6)), None, [19, 8.5, 6]),
        (((5,), (6,)), None, [19, 9.5, 7]),
        (((), (5, 6)), 20, [19, 8.5, 21]),
    ]:
        out, arrays = dv.zeros(3, "f8", device=device), (ramp(3) + 1, ramp(2) + 3)
        kernel[1, 1](out, arrays, Point(0.5, (3, 4)), nested, optional)
        assert (out.get().tolist(), arrays[0][0], arrays[1][0]) == (expected, -1, -1)
        kernel = pickle.loads(pickle.dumps(kernel))


def test_an_error_counts_a_tuple_as_one_argument():
    frozen = np.broadcast_to(np.int32(1), 3)
    with pytest.raises(ValueError, match="writes to argument 2, which is read-only"):
        unpack[1, 1](np.zeros(3), (ramp(3)[::2], frozen), Point(1, (3, 4)), ((), (5,)), None)
    with pytest.raises(TypeError, match="argument 2 must be a number or an array"):
        unpack[1, 1](np.zeros(3), (1, ("text",)))


def use_enums(out, color, size):
    chosen = Color.red if size > 1 else Color["green"]
    out[0], out[1], out[2] = chosen == color, chosen is not Color.green, chosen == Other.red
    out[3], out[4], out[5] = chosen == 1, color.value + Color.green.value, Size.big + size.value


USE_ENUMS = dv.jit(use_enums)


@pytest.mark.parametrize("color", [*Color, Other.red])
def test_enums(device, color):
    out, expected = dv.zeros(6, "i8", device=device), np.zeros(6, "i8")
    pickle.loads(pickle.dumps(USE_ENUMS))[1, 1](out, color, Size.big)
    use_enums(expected, color, Size.big)
    np.testing.assert_array_equal(out.get(), expected)


def test_unusual_arguments():
    class Weight(np.float32, enum.Enum):
        half = 0.5

    # Python would change the micro sign to a Greek letter in source code.
    fluid, out = collections.namedtuple("Fluid", "\u00b5 none")(2, None), np.zeros(1)
    kernel = dv.jit("def f(out, weight, fluid): out[0] = weight * fluid[0]")
    kernel[1, 1](out, Weight.half, fluid)
    assert out[0] == 1
    for _ in range(25):
        fluid = fluid, fluid
    with pytest.raises(TypeError, match="argument 3 has too many items"):
        kernel[1, 1](out, 1, fluid)


TENTHS = np.array([0.1, 0.2], ml_dtypes.bfloat16)


@dv.vectorize(["bfloat16(bfloat16, bfloat16)", "float16(f2, f2)", "f4(f4, f4)"])
def axpy(x, y):
    return x * 3 + y


@cuda.jit
def store_halves(out, x):
    out[0], out[1] = x, x + TENTHS[1]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_floats_as_arguments_and_in_ufuncs(device, dtype):
    out = dv.zeros(2, "f8", device=device)
    pickle.loads(pickle.dumps(store_halves))[1, 1](out, dtype(0.3))
    assert out.get().tolist() == [float(dtype(0.3)), float(dtype(0.3) + TENTHS[1])]
    x = np.linspace(-3, 3, 50).astype(dtype)
    for y in (x[::-1], dtype(0.7), 0.7, 2):
        result = axpy(dv.to_device(x, device=device), y).get()
        assert result.dtype == dtype
        np.testing.assert_array_equal(result, x * 3 + y)
    assert axpy(x, x.astype("f4"), device=device).dtype == "f4"


def test_a_program_written_for_numba(device):
    @cuda.jit(cuda.void(cuda.float32[:, :], cuda.float32[:, :]), fastmath=True)
    def double(out, a):
        i = cuda.grid(1)
        if i < len(a):
            np.add(a[i], a[i], out[i])

    host = np.asfortranarray(ramp(5, 3, dtype="f4"))
    expected = 2 * host
    with dv.using(device=device):
        stream = cuda.stream()
        a = cuda.to_device(host, stream=stream)
        host[:] = 0
        outs = cuda.device_array_like(a), cuda.device_array((5, 3), np.float32, order="F")
        for out in outs:
            double.forall(5, stream=stream)(out, cuda.to_device(a))
        cuda.synchronize()
    for out in outs:
        assert (out.device, out.strides) == (device, host.strides)
        np.testing.assert_array_equal(out.copy_to_host(), expected)


@cuda.jit
def accumulate(total, step):
    total[0] += step[0]


def test_numbas_streams_are_done_with_numpy_arrays_when_a_call_returns(device):
    with dv.using(device=device):
        stream, total, step = cuda.stream(), dv.zeros(1), np.zeros(1)
    for step[0] in (1, 2):
        stall(stream)
        accumulate[1, 1, stream](total, step)
    step[0] = 100
    stall(stream)
    assert axpy(np.ones(2, "f4"), 1, stream=stream).tolist() == [4, 4]
    with stream.auto_synchronize():
        on_device = axpy(total.astype("f4"), 1, stream=stream)
    assert (total.item(), on_device.item()) == (3, 10)
