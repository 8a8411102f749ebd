"""Calls to the functions of `devferry.lang`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from .. import ir, operators
from ..definition import Symbol
from ..signatures import element_named
from ..types import FLOAT16, INT64, ArrayType, Element, Record, Scalar, Space, alignment_of
from ..values import (
    NONE,
    Refusal,
    Static,
    Value,
    array,
    constant_integer,
    convert,
    describe,
    index,
    is_array,
    literal,
    number,
)
from . import indexing, library, views
from .builder import Builder


@dataclass(frozen=True)
class Site:
    """A call in the source. `name` stays the same each time that its function is compiled."""

    builder: Builder
    line: int
    name: str


@dataclass(frozen=True)
class Intrinsic:
    """`lower` takes the call's `Site` and then the value of each parameter."""

    parameters: tuple[str, ...]
    lower: Callable[..., Value]
    defaults: dict[str, Value] = field(default_factory=dict)


def named(name: str) -> Intrinsic:
    if name not in _INTRINSICS:
        raise Refusal(f"`{name}` is not a function")
    return _INTRINSICS[name]


def _coordinates(name: str, _: Site, ndim: Value) -> Value:
    rank = constant_integer(ndim, f"the argument of `{name}`")
    if not 1 <= rank <= 3:
        raise Refusal(f"`{name}` takes 1, 2 or 3, not {rank}")
    positions = tuple(ir.Position(INT64, name, axis) for axis in range(rank))
    return positions if rank > 1 else positions[0]


def _barrier(site: Site) -> Value:
    site.builder.emit(ir.Barrier(site.line))
    return NONE


def _fence(scope: str, site: Site) -> Value:
    site.builder.emit(ir.Fence(scope))
    return NONE


# A thread that has returned takes part in the barriers, but touches no memory, so it has no vote.
_VOTES = ir.Storage(ArrayType(Scalar("int32"), 1, "C", "shared"), "votes", (1,))


def _count(site: Site, predicate: Value) -> ir.Expr:
    builder, cell = site.builder, ir.Place(_VOTES, (index(0),), site.line)
    vote = ir.If(builder.snapshot(operators.truth(predicate)), [], [])
    indexing.store(builder, cell, literal(0))
    _barrier(site)
    builder.emit(vote)
    with builder.into(vote.if_true):
        _atomic("add", _ANY, site, _VOTES, index(0), literal(1))
    _barrier(site)
    count = indexing.load(builder, cell)
    _barrier(site)  # No thread may clear the cell for the next vote before all have read it.
    return convert(count, INT64)


def _all(site: Site, predicate: Value) -> ir.Expr:
    dissent = _count(site, operators.logical_not(operators.truth(predicate)))
    return convert(operators.compare("equal", dissent, index(0)), INT64)


def _any(site: Site, predicate: Value) -> ir.Expr:
    return convert(operators.truth(_count(site, predicate)), INT64)


def _element(dtype: Value, role: str) -> Element:
    match dtype:
        case Static(Symbol(name) | str(name)):
            if element := element_named(name.removeprefix("dtype.")):
                return element
    raise Refusal(f"the dtype of {role} must be a number type or a record, not {describe(dtype)}")


def _allocate(space: Space, site: Site, shape: Value, dtype: Value, _alignment: Value) -> ir.Expr:
    role = f"the shape of a {space} array"
    extents = tuple(
        constant_integer(each, role) for each in (shape if isinstance(shape, tuple) else (shape,))
    )
    type_ = ArrayType(_element(dtype, f"a {space} array"), len(extents), "C", space)
    if space == "shared" and extents == (0,):
        # Arrays of several types may lie in this memory, which those that count bytes allow for.
        type_ = replace(type_, alignment=alignment_of(type_.element.itemsize))
        memory = ir.DynamicShared()
        itemsize = index(type_.element.itemsize)
        count = operators.arithmetic("floor_divide", views.shape(memory)[0], itemsize)
        view = ir.View(type_, memory, index(0), (count,), (index(type_.unit_stride),))
        return site.builder.snapshot(view)
    if not extents or min(extents) <= 0:
        dynamic = "; a size of 0 alone asks for dynamic shared memory" * (space == "shared")
        raise Refusal(f"{role} must be positive, not {extents}{dynamic}")
    return ir.Storage(type_, site.name, extents)


def _constant_array(_: Site, ary: Value) -> Value:
    if not is_array(ary) or ir.array_type(ary).space != "constant":
        raise Refusal(f"`const.array_like` takes a captured NumPy array, not {describe(ary)}")
    return ary


_UNSIGNED = ("uint32", "uint64")
_INTEGERS = ("int32", "int64", *_UNSIGNED)
_ANY = (*_INTEGERS, "float32", "float64")
_ATOMICS = {
    **dict.fromkeys(("add", "sub", "min", "max", "nanmin", "nanmax", "exch"), _ANY),
    **dict.fromkeys(("and_", "or_", "xor"), _INTEGERS),
    **dict.fromkeys(("inc", "dec"), _UNSIGNED),
}


def _atomic(
    name: str, types: tuple[str, ...], site: Site, ary: Value, idx: Value, *operands: Value
) -> ir.Expr:
    type_ = ir.array_type(array(ary))
    place = indexing.locate(site.builder, ary, idx, site.line)
    indexing.check_writable(place)
    if type_.space == "local":
        raise Refusal("atomic operations work on arguments and shared arrays, not on local ones")
    if isinstance(type_.element, Record) or type_.element.name not in types:
        raise Refusal(f"`atomic.{name}` works on {', '.join(types)}, not {type_.element}")
    if len(place.indices) < type_.rank:
        raise Refusal(f"`atomic.{name}` on {type_} takes {type_.rank} indices")
    if not type_.is_aligned:
        raise Refusal("an atomic operation needs an aligned field; give the dtype `align=True`")
    operation = name.removesuffix("_").removeprefix("" if type_.element.kind == "f" else "nan")
    old = site.builder.temporary(type_.element)
    converted = tuple(convert(number(operand), type_.element) for operand in operands)
    site.builder.emit(ir.Atomic(old, operation, place, converted))
    return old


def _compare_and_swap(site: Site, ary: Value, old: Value, val: Value) -> ir.Expr:
    return _atomic("cas", _ANY, site, ary, index(0), old, val)


def _bits(name: str, _: Site, value: Value) -> ir.Expr:
    return library.bits(name, value)


def _library(symbol: str, site: Site, *values: Value) -> Value:
    return library.call(site.builder, symbol, list(values), site.line)


def _select(_: Site, predicate: Value, a: Value, b: Value) -> ir.Expr:
    return operators.select(operators.truth(predicate), number(a), number(b))


def _in_float16(symbol: str, site: Site, *values: Value) -> Value:
    return _library(symbol, site, *(convert(number(value), FLOAT16) for value in values))


# The functions of `fp16`, by their number of operands.
_FLOAT16_FUNCTIONS = {
    1: {
        **{f"h{name}": f"math.{name}" for name in ("sin", "cos", "tanh", "sqrt", "rsqrt")},
        **{f"h{name}": f"math.{name}" for name in ("log", "log2", "log10", "exp", "exp2", "exp10")},
        **{f"h{name}": f"math.{name}" for name in ("ceil", "floor", "trunc", "rcp")},
        **{"hrint": "builtins.rint", "hneg": "operator.negative", "habs": "operator.absolute"},
    },
    2: {
        **{"hadd": "operator.add", "hsub": "operator.subtract", "hmul": "operator.multiply"},
        **{"hdiv": "operator.divide", "hmin": "operator.fmin", "hmax": "operator.fmax"},
        **{"heq": "operator.equal", "hlt": "operator.less", "hle": "operator.less_equal"},
        **{"hne": "operator.not_equal", "hgt": "operator.greater", "hge": "operator.greater_equal"},
    },
    3: {"hfma": "math.fma"},
}

_INTRINSICS = {
    **{name: Intrinsic(("ndim",), partial(_coordinates, name)) for name in ("grid", "gridsize")},
    "syncthreads": Intrinsic((), _barrier),
    "syncthreads_count": Intrinsic(("predicate",), _count),
    "syncthreads_and": Intrinsic(("predicate",), _all),
    "syncthreads_or": Intrinsic(("predicate",), _any),
    "threadfence": Intrinsic((), partial(_fence, "device")),
    "threadfence_block": Intrinsic((), partial(_fence, "block")),
    "threadfence_system": Intrinsic((), partial(_fence, "system")),
    **{
        f"{space}.array": Intrinsic(
            ("shape", "dtype", "alignment"), partial(_allocate, space), {"alignment": NONE}
        )
        for space in ("shared", "local")
    },
    "const.array_like": Intrinsic(("ary",), _constant_array),
    **{
        f"atomic.{name}": Intrinsic(("ary", "idx", "val"), partial(_atomic, name, types))
        for name, types in _ATOMICS.items()
    },
    "atomic.cas": Intrinsic(("ary", "idx", "old", "val"), partial(_atomic, "cas", _ANY)),
    "atomic.compare_and_swap": Intrinsic(("ary", "old", "val"), _compare_and_swap),
    **{name: Intrinsic(("x",), partial(_bits, name)) for name in ("popc", "clz", "ffs", "brev")},
    "fma": Intrinsic(("a", "b", "c"), partial(_library, "math.fma")),
    "cbrt": Intrinsic(("x",), partial(_library, "math.cbrt")),
    "selp": Intrinsic(("predicate", "a", "b"), _select),
    **{
        f"fp16.{name}": Intrinsic(("a", "b", "c")[:count], partial(_in_float16, symbol))
        for count, functions in _FLOAT16_FUNCTIONS.items()
        for name, symbol in functions.items()
    },
}
