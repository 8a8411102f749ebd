"""Casting rules, and each call that converts."""

import tracemalloc
import warnings

import ml_dtypes
import numpy as np
import pytest

import devferry as dv
from conversions import BFLOAT16, PAIRS, TYPES, assert_converted, some_values, swapped
from support import NESTED, assert_placed, assert_same, elsewhere, noise, ramp, stall

RULES = ["no", "equiv", "safe", "same_kind", "unsafe"]
F4, F2 = np.dtype("f4"), np.dtype("f2")
LARGE = 1 << 17  # Assignment leaves smaller arrays to NumPy.


@pytest.mark.parametrize("casting", RULES)
def test_the_rules_are_numpys(casting):
    types = [*TYPES, *(swapped(dtype) for dtype in TYPES if dtype.itemsize > 1)]
    for dst_type in types:
        for src_type in types:
            dst, src = noise(3, dst_type), np.zeros(3, src_type)
            if np.can_cast(src_type, dst_type, casting):
                dv.copy(dst, src, casting=casting)
                assert_converted(dst, src)
            else:
                with pytest.raises(TypeError, match=f"casting='{casting}' refuses"):
                    dv.copy(dst, src, casting=casting)
                assert dst.tobytes() == noise(3, dst_type).tobytes()


def test_a_refusal_names_the_types_and_a_remedy_and_writes_nothing(device):
    dst = dv.to_device(ramp(5), device=device)
    for call in (dv.copy, dv.explain):
        with pytest.raises(TypeError, match=r"int32.*float32.*'equiv' refuses.*'unsafe'"):
            call(dst, np.ones(5, "f4"))
        with pytest.raises(TypeError, match=r"int32.*int64.*'safe' refuses.*'same_kind'"):
            call(dst, np.ones(5, "i8"), casting="safe")
    with pytest.raises(ValueError, match="broadcast"):
        dv.copy(dst, np.ones(4, "f4"), casting="unsafe")
    assert_same(dst, ramp(5))


@pytest.mark.parametrize(
    "dtype", ["longdouble", "S4", "M8[s]", NESTED, ml_dtypes.int4, ml_dtypes.float8_e3m4], ids=str
)
def test_other_types_copy_but_never_convert(device, dtype):
    other, floats = dv.to_device(noise(3, dtype), device=device), dv.zeros(3, "f4", device=device)
    for call in (
        lambda: dv.copy(other, floats, casting="unsafe"),
        lambda: dv.copy(floats, other, casting="unsafe"),
        lambda: other.astype("f4"),
        lambda: floats[:0].astype(dtype),
        lambda: dv.to_device(floats, dtype=dtype),
    ):
        with pytest.raises(TypeError, match="does not convert"):
            call()
    assert_same(other.astype(dtype), noise(3, dtype))


def test_bad_arguments():
    array = dv.zeros(3, device="cpu")
    with pytest.raises(ValueError, match=r"casting must be .* not 'same'"):
        dv.copy(array, array, casting="same")
    with pytest.raises(TypeError, match="casting must be a str"):
        dv.copy(array, array, casting=None)
    with pytest.raises(ValueError, match="order must be"):
        array.astype("f4", order="A")
    with pytest.raises(TypeError, match="Python objects"):
        array.astype(object)


def test_explain_counts_the_bytes_and_copies_nothing():
    dst = np.zeros(10, "f4")
    assert "40" in dv.explain(dst, np.ones(10, "u1"), casting="safe")
    assert not dst.any()


@pytest.mark.parametrize("order", "KCF")
def test_astype_and_to_device_lay_out_as_numpy_does(device, order):
    source = some_values((4, 5, 6), F4).transpose(1, 2, 0)
    strides = np.empty_like(source, F2, order).strides
    for result in (
        dv.to_device(source, device=device).astype("f2", order=order),
        dv.to_device(source, dtype="f2", order=order, device=device),
    ):
        assert (result.device, result.strides) == (device, strides)
        assert_converted(result, source, F2)
    same_type = dv.to_device(source.astype(">f4"), order=order, device=device)
    assert (same_type.dtype, same_type.strides) == (F4, np.empty_like(source, order=order).strides)


def test_astype_is_placed_like_its_array_and_is_always_new(place):
    array = dv.to_device(ramp(6, dtype="f4"), **place)
    assert_placed(array.astype("f2"), place["device"], place["kind"])
    moved = array.astype("f2", device=elsewhere(place["device"]))
    assert moved.device == elsewhere(place["device"])
    assert_same(moved, ramp(6, dtype="f2"))
    array.astype("f4").fill(9)
    assert_same(array, ramp(6, dtype="f4"))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)], ids=str)
def test_no_axes_and_no_elements(device, shape):
    source = some_values(shape, F4)
    assert_converted(dv.to_device(source, device=device).astype("f2"), source, F2)


def test_conversions_keep_a_queues_order(device, queue):
    array = dv.zeros(1000, "f4", device=device)
    stall(queue)
    array.set(ramp(1000, dtype="f4"), queue=queue)
    halves = array.astype("f2", queue=queue)
    dv.copy(array, np.zeros(1000, "u1"), casting="safe", queue=queue)
    assert_same(halves, ramp(1000, dtype="f2"))
    assert_same(array, np.zeros(1000, "f4"))


def test_pytorch_tensors():
    import torch

    source = torch.linspace(-400, 400, 35).reshape(5, 7)
    for dtype in (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2):
        narrow, wide = torch.empty(7, 5, dtype=dtype), torch.empty(7, 5, dtype=torch.float64)
        version = narrow._version
        dv.copy(narrow, source.T, casting="same_kind")
        dv.copy(wide, narrow, casting="safe")
        assert narrow._version > version
        assert torch.equal(wide, source.T.to(dtype).double())


def test_jax_arrays(device):
    import jax

    source = some_values(50, F4)
    on_cpu = jax.device_put(source, jax.devices("cpu")[0])
    assert_converted(dv.to_device(on_cpu, dtype="f2", device=device), source, F2)


def outcome(assign, dst, value):
    """What an assignment reports."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            assign(dst, ..., value)
        except FloatingPointError as error:
            return str(error)
    return {(warning.category, str(warning.message)) for warning in caught}


def assert_assigns_as_numpy(dtype, value):
    ours, theirs = dv.zeros(value.shape, dtype, device="cpu"), np.zeros(value.shape, dtype)
    reported = outcome(np.ndarray.__setitem__, theirs, value)
    assert outcome(dv.Array.__setitem__, ours, value) == reported, (value.dtype, dtype)
    if isinstance(reported, str):
        assert not ours.get().view("u1").any()
    elif ours.get().tobytes() != theirs.tobytes():
        np.testing.assert_array_equal(ours.get().astype("c16"), theirs.astype("c16"))


@pytest.mark.parametrize("src_type", TYPES, ids=str)
def test_assignment_keeps_numpys_values_warnings_and_errors(src_type):
    for extreme in (3, -3, 300, 7e4, 3.4e38, 1e300, 1e-50, np.inf, np.nan):
        value = np.ones(LARGE // 2, src_type)
        with np.errstate(all="ignore"):
            value[-1:] = np.array([extreme]).astype(src_type)
        for dst_type in (to for to, of in PAIRS if of == src_type):
            assert_assigns_as_numpy(dst_type, value)


@pytest.mark.parametrize("extreme", [1e300, 1e-300])
def test_assignment_heeds_numpys_error_state(extreme):
    with np.errstate(all="raise"):
        assert_assigns_as_numpy(F4, np.append(np.ones(LARGE), extreme))


@pytest.mark.parametrize(
    ("dst_type", "src_type"), [(BFLOAT16, "u1"), ("f2", "f4"), ("f4", ">f8"), ("i4", "f8")], ids=str
)
def test_assignment_makes_no_temporary(device, dst_type, src_type):
    value = (ramp(2000, 2000) % 251).astype(src_type).T
    if np.dtype(dst_type).kind == "f":
        value[0, :2] = np.nan, -np.inf
    array = dv.empty(value.shape, dst_type, device=device)
    tracemalloc.start()
    try:
        array.set(value)
        assert tracemalloc.get_traced_memory()[1] < array.nbytes / 4
    finally:
        tracemalloc.stop()
    assert_converted(array, value)


def test_assignment_leaves_the_cast_to_an_ml_dtypes_that_rounds_otherwise(monkeypatch):
    monkeypatch.setattr("ml_dtypes.__version__", "0.5.4")
    value, array = np.ones(LARGE), dv.empty(LARGE, BFLOAT16, device="cpu")
    tracemalloc.start()
    try:
        array.set(value)
        assert tracemalloc.get_traced_memory()[1] >= array.nbytes  # NumPy's own result.
    finally:
        tracemalloc.stop()
    assert_converted(array, value)


def test_a_queued_assignment_takes_the_values_at_once(device, queue):
    array, value = dv.empty(LARGE, "f4", device=device), np.ones(LARGE, "u1")
    stall(queue)
    array.set(value, queue=queue)
    value[:] = 2
    assert_same(array, np.ones(LARGE, "f4"))


def test_assignment_does_not_cast_a_device_array(device):
    with pytest.raises(TypeError, match="casting='same_kind'"):
        dv.empty(LARGE, "f2", device=device).set(dv.zeros(LARGE, "f4", device=device))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A checkpoint whose array is read in several pieces."""
    path, values = (
        tmp_path_factory.mktemp("converting") / "a.safetensors",
        some_values((1500, 1501), F4),
    )
    dv.save(path, {"w": values}, durable=False)
    return path, values


def test_entries_convert_while_reading(device, stored):
    path, values = stored
    with dv.open(path) as file:
        assert_converted(file["w"].read("f2", device=device), values, F2)
        assert_converted(
            file["w"][::-7, 3:50].read(dtype=F2, device=device), values[::-7, 3:50], F2
        )
        dst = dv.zeros((1501, 1500), "f2", device=device).T
        with pytest.raises(TypeError, match=r"'w'.*float16.*float32.*'equiv' refuses"):
            file["w"].read_into(dst)
        with pytest.raises(TypeError, match="does not convert to S4"):
            file["w"].read("S4")
        assert not dst.get().any()
        assert file["w"].read_into(dst, casting="same_kind") is dst
        assert_converted(dst, values)


def test_a_converting_read_verifies_checksums(stored, tmp_path):
    damaged = bytearray(stored[0].read_bytes())
    damaged[-1000] ^= 1
    (tmp_path / "damaged").write_bytes(damaged)
    with dv.open(tmp_path / "damaged") as file, pytest.raises(dv.FormatError, match="checksum"):
        file["w"].read("f2", device="cpu")


def test_python_values_go_straight_to_the_wanted_type(device):
    for values, dtype in [
        ([2**63 + 1, 1], "u8"),
        ([2**70], "f8"),
        ([(1, 2.0)], "i4,f4"),
        (["a"], "U3"),
    ]:
        assert_same(dv.to_device(values, dtype=dtype, device=device), np.array(values, dtype))
    with pytest.raises(OverflowError):
        dv.to_device([300, -1], dtype="u1", device=device)


def test_assignment_raises_for_a_signalling_nan_if_numpy_is_told_to():
    value = np.full(LARGE, 0x7F800001, "u4").view("f4")
    with np.errstate(invalid="raise"), pytest.raises(FloatingPointError):
        dv.empty(LARGE, "f8", device="cpu").set(value)
