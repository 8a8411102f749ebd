"""The typed intermediate representation (IR).

Expressions are pure, and their operands have already been converted to the types that the operation
works in. Anything that accesses memory or transfers control is a statement, so the order of
evaluation is explicit.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from .types import BOOL, ArrayType, Number, Scalar, Type


@dataclass(frozen=True, eq=False)
class Const:
    type: Scalar
    value: Number

    def __eq__(self, other: object) -> bool:
        # Compare by `repr`, so that 0.0 differs from -0.0 and NaN equals NaN.
        return isinstance(other, Const) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


@dataclass(frozen=True)
class Var:
    type: Type
    name: str
    volatile: bool = False


@dataclass(frozen=True)
class Operation:
    """An operation on numbers. `name` is NumPy's name, or the C library's for a `math` function.

    `mixes_signs` marks an integer operation that works in `float64` only because no integer type
    holds both of its operands.
    """

    type: Scalar
    name: str
    operands: tuple[Expr, ...]
    mixes_signs: bool = False


@dataclass(frozen=True)
class Cast:
    """Converts a number to another type, or an array to a more general array type."""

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
    """One of the thread's coordinates. `name` is its name in `devferry.lang`, such as "grid"."""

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


@dataclass(frozen=True)
class Faulted:
    """Whether any thread has failed a bounds check so far."""

    type: Scalar = BOOL


@dataclass(frozen=True)
class Defined:
    """Whether the back end defines `macro`. It can only be the whole condition of an `If`."""

    macro: str
    type: Scalar = BOOL


Expr = Const | Var | Operation | Cast | Select | Extent | Position | Storage | Faulted | Defined


@dataclass(frozen=True)
class Place:
    """An element or a row of an array. Indices are `int64`, and may be negative."""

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
    """Repeats until a `break`. A `counted` loop terminates regardless of the values it reads."""

    body: list[Statement]
    counted: bool


@dataclass
class Block:
    body: list[Statement]


@dataclass
class Jump:
    keyword: str


@dataclass
class Label:
    name: str


@dataclass
class Goto:
    """A forward jump. It never jumps into a branch or a loop."""

    label: Label


@dataclass
class Barrier:
    """A block-wide barrier. `line` is its source line, or 0 if the compiler inserted it."""

    line: int = 0


Statement = (
    Assign | Load | Store | Atomic | Call | If | Loop | Block | Jump | Label | Goto | Barrier
)


@dataclass(eq=False)
class Function:
    """A kernel or device function for one set of argument types.

    At each `return`, the variables in `results` hold the return values.
    """

    name: str
    parameters: list[Var] = field(default_factory=list)
    results: list[Var] = field(default_factory=list)
    body: list[Statement] = field(default_factory=list)


def walk(body: list[Statement]) -> Iterator[Statement]:
    """Yields every statement, nested ones included, in source order."""
    for statement in body:
        yield statement
        match statement:
            case If(_, if_true, if_false):
                yield from walk(if_true + if_false)
            case Loop(inner) | Block(inner):
                yield from walk(inner)


def walk_with_callees(body: list[Statement]) -> Iterator[Statement]:
    """Like `walk`, but also visits once each function that is called directly or indirectly."""
    seen: set[Function] = set()
    bodies = [body]
    while bodies:
        for statement in walk(bodies.pop()):
            yield statement
            if isinstance(statement, Call) and statement.function not in seen:
                seen.add(statement.function)
                bodies.append(statement.function.body)


def flattened(body: list[Statement]) -> Iterator[Statement]:
    """Yields the statements of `body`, replacing each `Block` with its contents."""
    for statement in body:
        if isinstance(statement, Block):
            yield from flattened(statement.body)
        else:
            yield statement


def functions(kernel: Function) -> list[Function]:
    """Returns `kernel`, followed by each function that it calls directly or indirectly."""
    calls = [each for each in walk_with_callees(kernel.body) if isinstance(each, Call)]
    return list(dict.fromkeys([kernel, *(call.function for call in calls)]))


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
