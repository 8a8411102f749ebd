"""Calls to Python's built-in functions, `math`, `cmath`, `operator`, ufuncs and number types."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from .. import ir, operators
from ..symbols import COMPLEX_FUNCTIONS, MATH_FUNCTIONS, UFUNCS
from ..types import BOOL, FLOAT32, FLOAT64, INT64, SCALAR_CODES, Scalar, promote
from ..values import Refusal, Value, convert, index, integer, is_array, literal, number, strong
from . import elementwise, indexing
from .builder import Builder

_ROUNDING = ("floor", "ceil", "trunc")


# Functions of one float that are written in terms of others.
_COMPOSED: dict[str, Callable[[ir.Expr], ir.Expr]] = {
    "degrees": lambda x: operators.arithmetic("multiply", x, literal(180 / math.pi)),
    "radians": lambda x: operators.arithmetic("multiply", x, literal(math.pi / 180)),
    "rcp": lambda x: operators.arithmetic("divide", literal(1), x),
    "rsqrt": lambda x: operators.arithmetic("divide", literal(1), _c_function("sqrt", [x])),
    "exp10": lambda x: _c_function("pow", [literal(10), x]),
}
_UNARY_OPERATORS = ("negative", "positive", "invert", "absolute", "logical_not", "conjugate")


def call(builder: Builder, symbol: str, arguments: list[Value], line: int) -> Value:
    module, _, name = symbol.partition(".")
    if module == "builtins":
        return _builtin(builder, name, arguments, line)
    if module == "ufunc":
        return _ufunc(builder, name, arguments, line)
    if module == "dtype":
        if name not in SCALAR_CODES:
            raise Refusal("a kernel cannot make a record by a call; use `local.array(1, dtype)[0]`")
        return _construct(Scalar(name), arguments)
    operands = [builder.reusable(number(each)) for each in arguments]
    if module == "operator":
        return _operator(name, operands)
    return _cmath(name, operands) if module == "cmath" else _math(builder, name, operands)


def bits(name: str, value: Value) -> ir.Expr:
    """`popc`, `clz`, `ffs` or `brev`."""
    operand = strong(number(value))
    type_ = ir.scalar_type(operand)
    if type_.kind not in "iu":
        raise Refusal(f"`{name}` takes an integer, not {type_}")
    return ir.Operation(type_ if name == "brev" else INT64, name, (operand,))


def _ufunc(builder: Builder, name: str, arguments: list[Value], line: int) -> Value:
    """Takes numbers, or else inputs that may be arrays and then the array to write."""
    if len(arguments) != getattr(np, name).nin + 1 or not is_array(out := arguments[-1]):
        if any(map(is_array, arguments)):
            raise Refusal(f"a kernel cannot allocate the result of `{name}`; pass an array for it")
        return call(builder, UFUNCS[name], arguments, line)

    def element(*items: Value) -> Value:
        return call(builder, UFUNCS[name], list(items), line)

    elementwise.apply(builder, out, element, arguments[:-1], line)
    return out


def _operator(name: str, operands: list[ir.Expr]) -> ir.Expr:
    _expect(name, 1 if name in _UNARY_OPERATORS else 2, len(operands))
    match name.split("_"):
        case ["logical", "not"]:
            return operators.logical_not(operators.truth(operands[0]))
        case ["logical", operation]:
            return operators.arithmetic(f"bitwise_{operation}", *map(operators.truth, operands))
        case ["conjugate"]:
            type_ = ir.scalar_type(operands[0])
            return ir.Operation(type_, name, tuple(operands)) if type_.kind == "c" else operands[0]
        case ["fmin" | "fmax"]:
            a, b = operands
            result = operators.arithmetic(f"{name[1:]}imum", a, b)
            if (type_ := ir.scalar_type(result)).kind != "f":
                return result
            return ir.Operation(type_, name, (convert(a, type_), convert(b, type_)))
    return operators.apply(name, *operands)


def _cmath(name: str, operands: list[ir.Expr]) -> Value:
    _expect(name, 2 if name == "rect" or (name == "log" and operands[1:]) else 1, len(operands))
    common = operators.common_type(operands)
    type_ = promote(common, Scalar("complex128", weak=True))
    if name == "rect":
        parts = [convert(operand, type_.component) for operand in operands]
        return ir.Operation(type_, name, (ir.Operation(type_, "complex", tuple(parts)),))
    z, *base = (convert(operand, type_) for operand in operands)
    if name in ("phase", "polar"):
        phase = ir.Operation(type_.component, "phase", (z,))
        return phase if name == "phase" else (operators.arithmetic("absolute", z), phase)
    result = ir.Operation(BOOL if name.startswith("is") else type_, name, (z,))
    return operators.arithmetic("divide", result, _cmath(name, base)) if base else result


def _expect(name: str, count: int, given: int) -> None:
    if given != count:
        raise Refusal(f"`{name}` takes {count} argument{'s' * (count != 1)} here, not {given}")


def _construct(type_: Scalar, arguments: list[Value]) -> ir.Expr:
    operands = [number(argument) for argument in arguments]
    if type_.kind == "c" and len(operands) == 2:
        parts = tuple(convert(operand, type_.component) for operand in operands)
        return ir.Operation(type_, "complex", parts)
    _expect(type_.name, 1, len(operands))
    return convert(operands[0], type_)


def _builtin(builder: Builder, name: str, arguments: list[Value], line: int) -> Value:
    match name, arguments:
        case "getitem", [base, subscript]:
            return indexing.item(builder, base, subscript, line)
        case "abs", [operand]:
            return operators.arithmetic("absolute", operand)
        case "bit_count", [operand]:
            return bits("popc", operators.arithmetic("absolute", operand))
        case "len", [operand]:
            return indexing.length(operand)
        case "pow", [base, exponent]:
            return operators.arithmetic("power", base, exponent)
        case "divmod", [_, _]:
            pair = [builder.reusable(number(argument)) for argument in arguments]
            return tuple(operators.arithmetic(op, *pair) for op in ("floor_divide", "remainder"))
        case "round", [operand]:
            if ir.scalar_type(number(operand)).kind in "biu":
                return operand
            return convert(_c_function("rint", [number(operand)]), INT64)
        case "round", [operand, digits] if (type_ := ir.scalar_type(number(operand))).kind == "f":
            # As in Numba, Python's `round` works in `float64`, and NumPy's in the operand's type.
            wide = convert(number(operand), FLOAT64)
            return convert(_round(wide, integer(digits, "the number of digits")), type_)
        case "round" | "around", [operand, digits]:
            return _round(number(operand), integer(digits, "the number of digits"))
        case "around", [operand]:
            return _round(number(operand), index(0))
        case "rint", [operand]:
            return _c_function("rint", [number(operand)])
        case ("min" | "max", [tuple(items)]) if items:
            return _extreme(name, list(items))
        case "min" | "max", [_, _, *_]:
            return _extreme(name, arguments)
        case "range" | "enumerate" | "zip" | "reversed", _:
            raise Refusal(f"`{name}` can only be what a `for` loop runs over")
    raise Refusal(f"a kernel cannot call `{name}` with these {len(arguments)} arguments")


def _round(operand: ir.Expr, digits: ir.Expr) -> ir.Expr:
    type_ = ir.scalar_type(operand)
    if type_.kind == "c":
        raise Refusal(f"`round` takes real numbers, not {type_}")
    return operand if type_.kind == "b" else ir.Operation(type_, "round", (operand, digits))


def _extreme(name: str, values: list[Value]) -> Value:
    operation = {"min": "minimum", "max": "maximum"}[name]
    return functools.reduce(lambda a, b: operators.arithmetic(operation, a, b), values)


def _floats(name: str, operands: list[ir.Expr]) -> list[ir.Expr]:
    """Converts `math` operands to their common floating-point type, or integers to float64."""
    common = operators.common_type(operands)
    if common.kind == "c":
        raise Refusal(f"`{name}` takes real numbers, not {common}")
    if common.kind != "f":
        common = Scalar(FLOAT64.name, common.weak)
    return [convert(operand, common) for operand in operands]


def _c_function(name: str, operands: list[ir.Expr]) -> ir.Expr:
    floats = _floats(name, operands)
    return ir.Operation(ir.scalar_type(floats[0]), name, tuple(floats))


def _math(builder: Builder, name: str, operands: list[ir.Expr]) -> Value:
    if name in COMPLEX_FUNCTIONS and any(ir.scalar_type(each).kind == "c" for each in operands):
        return _cmath(name, operands)  # NumPy's functions take either.
    if name in _COMPOSED:
        _expect(name, 1, len(operands))
        (x,) = _floats(name, operands)
        wide = convert(x, FLOAT32) if ir.scalar_type(x).is_half else x
        return convert(_COMPOSED[name](wide), ir.scalar_type(x))
    if name == "log" and len(operands) == 2:
        logarithms = [_c_function("log", [operand]) for operand in _floats(name, operands)]
        return operators.arithmetic("divide", *logarithms)
    if name in MATH_FUNCTIONS:
        c_name, count = MATH_FUNCTIONS[name]
        _expect(name, count, len(operands))
        if name in _ROUNDING and ir.scalar_type(operands[0]).kind in "biu":
            return operands[0]
        if name == "nextafter" and (common := operators.common_type(operands)).is_half:
            raise Refusal(f"`nextafter` is not defined for {common}")
        if name == "fma" and (common := operators.common_type(operands)).is_half:
            # Rounding to `float32` first could lose the digit that breaks a tie.
            exact = [convert(convert(operand, common), FLOAT64) for operand in operands]
            return convert(_c_function(c_name, exact), common)
        return _c_function(c_name, operands)

    _expect(name, 2 if name == "ldexp" else 1, len(operands))
    x = _floats(name, operands[:1])[0]
    type_ = ir.scalar_type(x)
    match name:
        case "isnan" | "isinf" | "isfinite":
            return ir.Operation(BOOL, name, (x,))
        case "ldexp":
            return ir.Operation(type_, name, (x, integer(operands[1], "the exponent")))
        case "frexp":
            exponent = builder.reusable(ir.Operation(INT64, "exponent", (x,)))
            fraction = ir.Operation(type_, "ldexp", (x, operators.arithmetic("negative", exponent)))
            return fraction, exponent
        case "modf":
            whole = builder.reusable(_c_function("trunc", [x]))
            difference = operators.arithmetic("subtract", x, whole)
            fraction_size = operators.select(
                ir.Operation(BOOL, "isinf", (x,)), literal(0.0), difference
            )
            return _c_function("copysign", [fraction_size, x]), whole
    raise Refusal(f"a kernel cannot call `math.{name}`")
