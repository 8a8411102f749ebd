"""Calls to the functions of `devferry.lang`."""

from __future__ import annotations

from .. import ir
from ..definition import Symbol
from ..types import INT64, SCALAR_CODES, ArrayType, Scalar, Space
from ..values import NONE, Refusal, Static, Value, constant_integer, convert, describe, number
from . import indexing
from .builder import Builder

_ATOMIC_TYPES = ("int32", "uint32", "int64", "uint64", "float32", "float64")

_PARAMETERS = {
    "grid": ("ndim",),
    "gridsize": ("ndim",),
    "syncthreads": (),
    "shared.array": ("shape", "dtype"),
    "local.array": ("shape", "dtype"),
    "atomic.cas": ("ary", "idx", "old", "val"),
    **{f"atomic.{name}": ("ary", "idx", "val") for name in ("add", "min", "max", "exch")},
}


def parameter_names(name: str) -> tuple[str, ...]:
    if name not in _PARAMETERS:
        raise Refusal(f"`{name}` is not a function")
    return _PARAMETERS[name]


def call(builder: Builder, name: str, arguments: list[Value], line: int, site: str) -> Value:
    """Lowers a call. `site` identifies the call site, and names any array allocated there."""
    match name:
        case "grid" | "gridsize":
            rank = constant_integer(arguments[0], f"the argument of `{name}`")
            if not 1 <= rank <= 3:
                raise Refusal(f"`{name}` takes 1, 2 or 3, not {rank}")
            positions = tuple(ir.Position(INT64, name, axis) for axis in range(rank))
            return positions if rank > 1 else positions[0]
        case "syncthreads":
            builder.emit(ir.Barrier(line))
            return NONE
        case "shared.array":
            return _allocate("shared", site, *arguments)
        case "local.array":
            return _allocate("local", site, *arguments)
    return _atomic(builder, name.removeprefix("atomic."), arguments, line)


def _allocate(space: Space, site: str, *arguments: Value) -> ir.Storage:
    shape, dtype = arguments
    role = f"the shape of a {space} array"
    extents = tuple(
        constant_integer(each, role) for each in (shape if isinstance(shape, tuple) else (shape,))
    )
    if not extents or min(extents) <= 0:
        raise Refusal(f"{role} must be positive, not {extents}; its size cannot be set at launch")
    match dtype:
        case Static(Symbol(name) | str(name)) if name.removeprefix("dtype.") in SCALAR_CODES:
            element = Scalar(name.removeprefix("dtype."))
            return ir.Storage(ArrayType(element, len(extents), "C", space), site, extents)
    raise Refusal(f"the dtype of a {space} array must be a number type, not {describe(dtype)}")


def _atomic(builder: Builder, name: str, arguments: list[Value], line: int) -> ir.Expr:
    array, subscript, *operands = arguments
    type_ = ir.array_type(indexing.array(array))
    place = indexing.writable_element(builder, array, subscript, line)
    if type_.space == "local":
        raise Refusal("atomic operations work on arguments and shared arrays, not on local ones")
    if type_.element.name not in _ATOMIC_TYPES:
        raise Refusal(f"atomic operations work on {', '.join(_ATOMIC_TYPES)}, not {type_.element}")
    old = builder.temporary(type_.element)
    converted = tuple(convert(number(operand), type_.element) for operand in operands)
    builder.emit(ir.Atomic(old, name, place, converted))
    return old
