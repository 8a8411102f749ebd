"""The typed intermediate form.

Expressions are pure, and their operands already have the types that the operation works in.
Whatever touches memory or transfers control is a statement, so the order of evaluation is explicit.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from .types import ArrayType, Number, Scalar, Type


@dataclass(frozen=True, eq=False)
class Const:
    type: Scalar
    value: Number

    def __eq__(self, other: object) -> bool:
        # By spelling, because 0.0 is not -0.0 here and NaN is NaN.
        return isinstance(other, Const) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


@dataclass(frozen=True)
class Var:
    type: Type
    name: str


@dataclass(frozen=True)
class Operation:
    """`name` is NumPy's for the operation, or the C library's for a function of `math`."""

    type: Scalar
    name: str
    operands: tuple[Expr, ...]


@dataclass(frozen=True)
class Cast:
    """Between numbers, or from an array to a more general type of array."""

    type: Type
    operand: Expr


@dataclass(frozen=True)
class Select:
    type: Scalar
    condition: Expr
    if_true: Expr
    if_false: Expr


@dataclass(frozen=True)
class Extent:
    type: Scalar
    array: Expr
    axis: int


@dataclass(frozen=True)
class Position:
    """One of the thread's coordinates; `name` is that of `devferry.lang`."""

    type: Scalar
    name: str
    axis: int


@dataclass(frozen=True)
class Storage:
    """An array of fixed shape in shared, local or constant memory."""

    type: ArrayType
    name: str
    shape: tuple[int, ...]
    contents: tuple[Const, ...] = ()


Expr = Const | Var | Operation | Cast | Select | Extent | Position | Storage


@dataclass(frozen=True)
class Place:
    """An element or a row. Indices are `int64`, and may be negative."""

    array: Expr
    indices: tuple[Expr, ...]
    line: int


@dataclass
class Assign:
    target: Var
    value: Expr


@dataclass
class Load:
    """Reads an element, or takes a view if `target` is an array."""

    target: Var
    place: Place


@dataclass
class Store:
    place: Place
    value: Expr


@dataclass
class Atomic:
    target: Var
    name: str
    place: Place
    operands: tuple[Expr, ...]


@dataclass
class Call:
    targets: tuple[Var, ...]
    function: Function
    arguments: tuple[Expr, ...]


@dataclass
class If:
    condition: Expr
    if_true: list[Statement]
    if_false: list[Statement]


@dataclass
class Loop:
    """Repeats until a `break`. A counted one ends whatever values it reads."""

    body: list[Statement]
    counted: bool


@dataclass
class Block:
    body: list[Statement]


@dataclass
class Jump:
    keyword: str


@dataclass
class Barrier:
    pass


Statement = Assign | Load | Store | Atomic | Call | If | Loop | Block | Jump | Barrier


@dataclass(eq=False)
class Function:
    """A kernel or device function for one set of argument types.

    At each `return`, the variables in `results` hold what is returned.
    """

    name: str
    parameters: list[Var] = field(default_factory=list)
    results: list[Var] = field(default_factory=list)
    body: list[Statement] = field(default_factory=list)


def walk(body: list[Statement]) -> Iterator[Statement]:
    """Every statement, in the order of the source."""
    for statement in body:
        yield statement
        match statement:
            case If(_, if_true, if_false):
                yield from walk(if_true + if_false)
            case Loop(inner) | Block(inner):
                yield from walk(inner)


def walk_with_callees(body: list[Statement]) -> Iterator[Statement]:
    """Every statement, and those of each function that it reaches."""
    seen: set[Function] = set()
    bodies = [body]
    while bodies:
        for statement in walk(bodies.pop()):
            yield statement
            if isinstance(statement, Call) and statement.function not in seen:
                seen.add(statement.function)
                bodies.append(statement.function.body)


def subexpressions(expression: Expr) -> Iterator[Expr]:
    yield expression
    operands: tuple[Expr, ...] = ()
    match expression:
        case Operation():
            operands = expression.operands
        case Cast(_, operand) | Extent(_, operand):
            operands = (operand,)
        case Select(_, condition, if_true, if_false):
            operands = (condition, if_true, if_false)
    for operand in operands:
        yield from subexpressions(operand)


def scalar_type(expression: Expr) -> Scalar:
    assert isinstance(expression.type, Scalar)
    return expression.type


def array_type(expression: Expr) -> ArrayType:
    assert isinstance(expression.type, ArrayType)
    return expression.type
