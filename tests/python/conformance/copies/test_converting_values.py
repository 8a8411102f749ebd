"""The values that conversions give: every pair of types, on every instruction set and back end."""

import platform
import warnings

import numpy as np
import pytest

import devferry as dv
from conversions import (
    BFLOAT16,
    PAIRS,
    TYPES,
    assert_converted,
    check_every_pair_on_the_host,
    device_source,
    hard_values,
    kernel_for,
    some_values,
    swapped,
)
from support import HELPERS, run_python


def instruction_sets():
    """The values of `DEVFERRY_SIMD` on this CPU, which the error for a wrong one lists."""
    code = """
        try:
            dv.copy(np.empty(1), np.ones(1))
        except ValueError as error:
            print(error)
    """
    message = run_python(code, env={"DEVFERRY_SIMD": "?"})
    return message.split(" must be ")[1].split(" on this CPU")[0].replace(",", " or").split(" or ")


def test_every_pair_with_each_instruction_set():
    names = instruction_sets()
    assert "portable" in names
    assert len(names) > 1 or platform.machine() not in ("x86_64", "aarch64")
    for name in names:
        run_python(
            "import conversions; conversions.check_every_pair_on_the_host()",
            env={"DEVFERRY_SIMD": name},
            cwd=HELPERS,
        )


@pytest.mark.parametrize("src_type", TYPES, ids=str)
def test_either_byte_order_on_the_host(src_type):
    for dst_type in TYPES:
        for to, of in [(swapped(dst_type), src_type), (dst_type, swapped(src_type))]:
            if dst_type != src_type:
                source = some_values(700, of)
                assert_converted(dv.to_device(source, dtype=to, device="cpu"), source, to)


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([np.nan, np.inf, -np.inf, 300.0, -1.5, 254.9], "uint8", [0, 255, 0, 255, 0, 254]),
        ([np.nan, 2.0**63, -1e30, -2.9], "int64", [0, 2**63 - 1, -(2**63), -2]),
        ([np.nan, -0.0, 5e-324], "bool", [True, False, True]),
        ([1j, 0j], "bool", [True, False]),
        ([257, -1], "uint8", [1, 255]),
        # Through the nearest float32, this would become a tie, and round down to 1.
        ([1 + 2**-8 + 2**-40], BFLOAT16, [1 + 2**-7]),
    ],
)
def test_known_answers(values, dtype, expected):
    assert dv.to_device(np.array(values), dtype=dtype, device="cpu").get().tolist() == expected


def test_flushing_subnormals_changes_nothing():
    import torch

    sources = [hard_values(dtype) for dtype in TYPES]
    smallest = np.array([1], "u4").view("f4")
    assert torch.set_flush_denormal(True)
    try:
        results = [
            (dv.to_device(source, dtype=dtype, device="cpu"), source)
            for source in sources
            for dtype in ("?", "f4", "f8", BFLOAT16, "float8_e8m0fnu")
            if source.dtype != dtype
        ]
        assert (smallest * np.float32(1)).view("u4") == 0, "the copies left the mode changed"
    finally:
        torch.set_flush_denormal(False)
    for result, source in results:
        assert_converted(result, source)


def test_overflow_and_nan_give_no_warning():
    source, results = hard_values(np.dtype("f8")), []
    with warnings.catch_warnings(), np.errstate(all="raise"):
        warnings.simplefilter("error")
        for dtype in ("f2", "f4", "i4"):
            results.append(dv.to_device(source, dtype=dtype, device="cpu"))
    for result in results:
        assert_converted(result, source)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other processors may have no traps")
def test_a_program_that_traps_floating_point_exceptions_can_convert():
    code = """
import ctypes
huge, signalling = np.full(99, 1e30, "f4"), np.full(99, 0x7C01, "u2").view("f2")
invalid, overflow, libm = 1, 8, ctypes.CDLL("libm.so.6")
libm.feenableexcept(invalid | overflow)
results = dv.view(huge).astype("f2"), dv.view(signalling).astype("f4")
libm.fedisableexcept(invalid | overflow)
print(*(result[0].item() for result in results))
"""
    assert run_python(code) == "inf nan"


def check_device_source(pairs, device, options=()):
    kernel = kernel_for(pairs, options)
    sources = {of: dv.to_device(hard_values(of).view("u1"), device=device) for _, of in pairs}
    for number, (dst_type, src_type) in enumerate(pairs):
        count = len(hard_values(src_type))
        result = dv.empty(count * dst_type.itemsize, "u1", device=device)
        kernel[4, 64](result, sources[src_type], number, count)
        assert_converted(result.get().view(dst_type), hard_values(src_type))


def test_every_pair_in_device_code(device):
    if device.backend in ("cpu", "delayed"):
        check_every_pair_on_the_host()  # These have no copy kernels.
        return
    wide = [dtype for dtype in TYPES if dtype.itemsize > 1]
    other_order = [
        (swapped(to), swapped(of)) for to, of in zip(wide, wide[1:] + wide[:1], strict=True)
    ]
    # PoCL prints the count of any warnings, which users would see.
    check_device_source(
        PAIRS + other_order, device, ["-Werror"] if device.backend == "opencl" else []
    )


def test_device_code_needs_no_subnormals(targets):
    flags = {"opencl": ["-cl-denorms-are-zero"], "cuda": ["--ftz=true"]}
    tiny = [np.dtype(name) for name in ("?", "f2", "f4", "f8", BFLOAT16, "float8_e8m0fnu")]
    pairs = [(to, of) for to, of in PAIRS if to in tiny and of in tiny]
    assert all("f64" not in device_source(0, *pair) for pair in PAIRS)
    for device in targets:
        if device.backend in flags:
            check_device_source(pairs, device, flags[device.backend])
