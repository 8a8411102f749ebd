"""Calls to Python's built-in functions, `math`, and the number types."""

from __future__ import annotations

import functools
import math

from .. import ir, operators
from ..symbols import MATH_FUNCTIONS
from ..types import BOOL, FLOAT64, INT64, Scalar
from ..values import Refusal, Value, convert, integer, literal, number
from . import indexing
from .builder import Builder

_ROUNDING = ("floor", "ceil", "trunc")


def call(builder: Builder, symbol: str, arguments: list[Value]) -> Value:
    module, _, name = symbol.partition(".")
    if module == "dtype":
        return _construct(Scalar(name), arguments)
    if module == "math":
        return _math(builder, name, [builder.reusable(number(each)) for each in arguments])
    return _builtin(builder, name, arguments)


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


def _builtin(builder: Builder, name: str, arguments: list[Value]) -> Value:
    match name, arguments:
        case "abs", [operand]:
            return operators.arithmetic("absolute", operand)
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
        case "rint", [operand]:
            return _c_function("rint", [number(operand)])
        case ("min" | "max", [tuple(items)]) if items:
            return _extreme(name, list(items))
        case "min" | "max", [_, _, *_]:
            return _extreme(name, arguments)
        case "range" | "enumerate", _:
            raise Refusal(f"`{name}` can only be what a `for` loop runs over")
    raise Refusal(f"a kernel cannot call `{name}` with these {len(arguments)} arguments")


def _extreme(name: str, values: list[Value]) -> Value:
    operation = {"min": "minimum", "max": "maximum"}[name]
    return functools.reduce(lambda a, b: operators.arithmetic(operation, a, b), values)


def _floats(name: str, operands: list[ir.Expr]) -> list[ir.Expr]:
    """Converts `math` operands to float32 if NumPy's promotion gives that, else to float64."""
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
    if name == "log" and len(operands) == 2:
        logarithms = [_c_function("log", [operand]) for operand in _floats(name, operands)]
        return operators.arithmetic("divide", *logarithms)
    if name in MATH_FUNCTIONS:
        c_name, count = MATH_FUNCTIONS[name]
        _expect(name, count, len(operands))
        if name in _ROUNDING and ir.scalar_type(operands[0]).kind in "biu":
            return operands[0]
        return _c_function(c_name, operands)

    _expect(name, 2 if name == "ldexp" else 1, len(operands))
    x = _floats(name, operands[:1])[0]
    type_ = ir.scalar_type(x)
    match name:
        case "isnan" | "isinf" | "isfinite":
            return ir.Operation(BOOL, name, (x,))
        case "degrees":
            return operators.arithmetic("multiply", x, literal(180 / math.pi))
        case "radians":
            return operators.arithmetic("multiply", x, literal(math.pi / 180))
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
