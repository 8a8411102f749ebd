"""The types that copies convert between, hard values of each, and NumPy as the oracle for them."""

import ctypes
import functools
import itertools
import warnings

import ml_dtypes
import numpy as np

import devferry as dv
from support import NUMBERS

FLOAT8 = ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
TYPES = [*NUMBERS, BFLOAT16, *(np.dtype(getattr(ml_dtypes, f"float8_{name}")) for name in FLOAT8)]
# Each is (destination, source).
PAIRS = list(itertools.permutations(TYPES, 2))


def pair_id(pair):
    return f"{pair[1]}-to-{pair[0]}"


def swapped(dtype):
    return dtype.newbyteorder() if dtype.itemsize > 1 else dtype


def _word_size(dtype):
    return dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize


def _words(values):
    """The bits of each real number, in C order and the host's byte order."""
    flat = np.array(values.view(f"V{values.itemsize}"), order="C").reshape(-1)
    words = flat.view(f"u{_word_size(values.dtype)}")
    return words if values.dtype.isnative else words.byteswap()


def in_byte_order(values, dtype):
    """The same numbers as `dtype`, which is their type in either byte order."""
    words = _words(values)
    return (words if dtype.isnative else words.byteswap()).view(dtype).reshape(values.shape)


def _native(values):
    return in_byte_order(values, values.dtype.newbyteorder("="))


def _around(centres):
    """Unsigned integers, each with its two neighbours."""
    return np.concatenate([centres - 1, centres, centres + 1])


def _hard_integers(dtype, random):
    """Powers of two, and values that each floating-point type finds a tie."""
    bits = 8 * dtype.itemsize
    found = [0]
    for top, kept in itertools.product(range(bits), [1, 3, 4, 8, 11, 24, 53]):
        for digits in (0, 1, 2 ** (kept - 1) - 1, int(random.integers(2 ** (kept - 1)))):
            found += [1 << top, ((1 << kept | digits << 1 | 1) << top >> kept) % 2**bits]
    unsigned = _around(np.unique(np.array(found, f"u{dtype.itemsize}")))
    return np.concatenate([unsigned, ~unsigned]).view(dtype)


def _hard_floats(dtype, random):
    """Ties for every smaller type and for its subnormals, at each exponent that any type has."""
    info, unsigned = np.finfo(dtype), np.dtype(f"u{dtype.itemsize}")
    top = 2**info.nexp - 1
    near = np.clip(np.arange(-155, 131) + top // 2, 0, top)
    exponents = np.unique([0, 1, 2, top - 1, top, *near, *random.integers(top, size=8)])
    full = 2**info.nmant - 1
    mantissas = {0}
    for dropped in range(1, info.nmant + 1):
        if info.nmant - dropped <= 23:
            half = 1 << (dropped - 1)
            mantissas |= {half, (3 * half) & full, full + 1 - half, (full + 1 - 3 * half) & full}
    centres = exponents.astype(unsigned)[:, None] << info.nmant | np.array(
        sorted(mantissas), unsigned
    )
    positive = np.unique(_around(centres.reshape(-1))).view(dtype)
    # Some are close to an integer type's limits, and a few signs are enough for the rest.
    limits = np.array(
        [2.0**bits + step / 2 for bits in (7, 8, 15, 16, 31, 32) for step in range(-4, 4)]
    )
    special = np.array([0, np.inf, np.nan, *limits, *2.0 ** np.arange(66)], dtype)
    special = _around(special.view(unsigned)).view(dtype)
    return np.concatenate([positive, -positive[::5], special, -special])


@functools.cache
def hard_values(dtype):
    """Every value of a type of one or two bytes. For wider ones, edge cases and random bits."""
    if not dtype.isnative:
        return in_byte_order(hard_values(dtype.newbyteorder()), dtype)
    if dtype.itemsize <= 2:
        return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    random = np.random.default_rng(dtype.num)
    if dtype.kind == "c":
        parts = hard_values(np.finfo(dtype).dtype)
        zeros = np.array([0.0, -0.0, np.nan, np.finfo(dtype).smallest_subnormal], parts.dtype)
        pairs = np.stack([parts, random.permutation(parts)], axis=1)
        return np.concatenate([pairs, list(itertools.product(zeros, zeros))]).view(dtype).ravel()
    edges = (_hard_floats if dtype.kind == "f" else _hard_integers)(dtype, random)
    return np.concatenate([edges, np.frombuffer(random.bytes(2000 * dtype.itemsize), dtype)])


def some_values(shape, dtype, seed=0):
    """A random choice of the hard values."""
    values = hard_values(dtype)
    chosen = np.random.default_rng(seed).integers(len(values), size=shape)
    return np.array(values.view(f"V{dtype.itemsize}")[chosen]).view(dtype)


def converted(values, dtype):
    """`values.astype(dtype)`, with devferry's values where NumPy's are undefined."""
    values, native = _native(values), dtype.newbyteorder("=")
    if values.dtype.kind == "b":
        values = values.view("u1") != 0
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", np.exceptions.ComplexWarning)
        result = np.array(values).astype(native)
        if dtype.kind in "iu" and values.dtype.kind not in "iub":
            real, limits = values.astype("f8"), np.iinfo(native)
            result[real <= limits.min] = limits.min
            result[real >= float(limits.max)] = limits.max
            result[np.isnan(real)] = 0
    return in_byte_order(result, dtype)


def assert_converted(actual, source, dtype=None):
    """Checks the bits of `actual`, which may be on a device. Any NaN matches any other."""
    actual = actual.get() if isinstance(actual, dv.Array) else actual
    assert dtype is None or actual.dtype == dtype
    assert actual.shape == source.shape
    ours, theirs = _words(actual), _words(converted(source, actual.dtype))
    wrong = np.flatnonzero(ours != theirs)
    if wrong.size and actual.dtype.kind not in "iub":
        part = f"f{ours.itemsize}" if actual.dtype.kind == "c" else actual.dtype.newbyteorder("=")
        with np.errstate(all="ignore"):
            wrong = wrong[~(np.isnan(ours[wrong].view(part)) & np.isnan(theirs[wrong].view(part)))]
    if wrong.size:
        first = wrong[0]
        value = _words(source).reshape(source.size, -1)[first * actual.size // ours.size]
        raise AssertionError(
            f"{source.dtype} to {actual.dtype}: {wrong.size} are wrong, and the bits "
            f"{[hex(word) for word in value]} give {ours[first]:#x} instead of {theirs[first]:#x}"
        )


def check_every_pair_on_the_host():
    for dst_type, src_type in PAIRS:
        source = hard_values(src_type)
        result = np.empty(source.shape, dst_type)
        dv.copy(result, source, casting="unsafe")
        assert_converted(result, source)


def device_source(number, dst_type, src_type):
    """The function that copy kernels call for this pair, as `convert_<number>`."""
    library = ctypes.CDLL(dv._core.__file__)
    library.devferry_conversion_source.restype = ctypes.c_char_p
    names = [each.newbyteorder("=").name.encode() for each in (dst_type, src_type)]
    text = library.devferry_conversion_source(
        names[0], not dst_type.isnative, names[1], not src_type.isnative
    ).decode()
    return (
        text.replace("dv_convert", f"convert_{number}")
        .replace("dst_item", f"dv_u{8 * dst_type.itemsize}")
        .replace("src_item", f"dv_u{8 * src_type.itemsize}")
    )


def kernel_for(pairs, options=()):
    """A kernel that converts by the pair at a given position."""
    source = "#ifdef DV_ON_HOST\ntypedef struct { dv_u64 low, high; } dv_u128;\n#endif\n"
    cases = ""
    for number, (dst_type, src_type) in enumerate(pairs):
        source += device_source(number, dst_type, src_type)
        to, of = (f"dv_u{8 * each.itemsize}" for each in (dst_type, src_type))
        cases += f"case {number}: ((DV_GLOBAL {to}*)dst)[i] = "
        cases += f"convert_{number}(((DV_GLOBAL const {of}*)src)[i]); break;\n"
    source += f"""
        DV_KERNEL void convert(DV_GLOBAL dv_u8* dst, DV_GLOBAL const dv_u8* src,
                               int pair, int count) {{
          for (int i = (int)DV_GRID(0); i < count; i += (int)DV_GRID_SIZE(0))
            switch (pair) {{ {cases} }}
        }}"""
    return dv.Kernel(
        source,
        "convert",
        "void(uint8*, const uint8*, int32, int32)",
        language="portable",
        options=options,
    )
