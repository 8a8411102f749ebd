"""The typed intermediate representation (IR).

Expressions are pure, and their operands have already been converted to the types that the operation
works in. Anything that accesses memory or transfers control is a statement, so the order of
evaluation is explicit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from .types import BOOL, UINT8, ArrayType, Number, Scalar, Type


@dataclass(frozen=True, eq=False)
class Const:
    """`integer` is the exact value of a float that was converted from an integer."""

    type: Scalar
    value: Number
    integer: int | None = field(default=None, repr=False)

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
class Stride:
    """In elements, or in bytes if the array's type has an `alignment`."""

    type: Scalar
    array: Expr
    axis: int


@dataclass(frozen=True)
class View:
    """Another array over the memory of `array`. `offset` counts as the strides of `array` do."""

    type: ArrayType
    array: Expr
    offset: Expr
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]


@dataclass(frozen=True)
class Position:
    """One of the thread's coordinates. `name` is its name in `devferry.lang`, such as "grid"."""

    type: Scalar
    name: str
    axis: int


@dataclass(frozen=True)
class Storage:
    """An array of fixed shape in shared, local or constant memory.

    The `contents` of records are their bytes, as unsigned words the size of their alignment.
    """

    type: ArrayType
    name: str
    shape: tuple[int, ...]
    contents: tuple[Const, ...] = ()


@dataclass(frozen=True)
class DynamicShared:
    """The bytes of shared memory whose number the launch gives."""

    type: ArrayType = field(default=ArrayType(UINT8, 1, "C", "shared"))


@dataclass(frozen=True)
class Faulted:
    """Whether any thread has failed a bounds check so far."""

    type: Scalar = BOOL


@dataclass(frozen=True)
class Defined:
    """Whether the back end defines `macro`. It can only be the whole condition of an `If`."""

    macro: str
    type: Scalar = BOOL


Expr = (
    Const
    | Var
    | Operation
    | Cast
    | Select
    | Extent
    | Stride
    | View
    | Position
    | Storage
    | DynamicShared
    | Faulted
    | Defined
)


@dataclass(frozen=True)
class Place:
    """An element or a row of an array. Indices are `int64`, and may be negative.

    They apply to the first axes, unless `axes` names others, in increasing order.
    """

    array: Expr
    indices: tuple[Expr, ...]
    line: int
    axes: tuple[int, ...] = ()

    @property
    def indexed_axes(self) -> tuple[int, ...]:
        return self.axes or tuple(range(len(self.indices)))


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


@dataclass
class Fence:
    """Orders the thread's accesses, as the "block", the "device" or the "system" sees them."""

    scope: str


@dataclass
class Fault:
    """Reports, if bounds are checked, that an index has reached `extent` along `axis`."""

    extent: Expr
    axis: int
    line: int


@dataclass
class Apart:
    """The code that follows needs these kernel parameters not to overlap. A launch checks that."""

    parameters: frozenset[int]
    may_be_equal: bool


Statement = (
    Assign
    | Load
    | Store
    | Atomic
    | Call
    | If
    | Loop
    | Block
    | Jump
    | Label
    | Goto
    | Barrier
    | Fence
    | Fault
    | Apart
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


# The fields of each kind of expression that hold an operand, or a tuple of them.
_OPERAND_FIELDS: dict[type, tuple[str, ...]] = {
    Operation: ("operands",),
    Cast: ("operand",),
    Select: ("condition", "if_true", "if_false"),
    Extent: ("array",),
    Stride: ("array",),
    View: ("array", "offset", "shape", "strides"),
}


def subexpressions(expression: Expr) -> Iterator[Expr]:
    yield expression
    for name in _OPERAND_FIELDS.get(type(expression), ()):
        held = getattr(expression, name)
        for operand in held if isinstance(held, tuple) else (held,):
            yield from subexpressions(operand)


def map_operands(expression: Expr, function: Callable[[Expr], Expr]) -> Expr:
    """Returns `expression` with `function` applied to each of its direct operands."""
    changes: dict[str, Any] = {}
    for name in _OPERAND_FIELDS.get(type(expression), ()):
        held = getattr(expression, name)
        changes[name] = tuple(map(function, held)) if isinstance(held, tuple) else function(held)
    return replace(expression, **changes)


def scalar_type(expression: Expr) -> Scalar:
    assert isinstance(expression.type, Scalar)
    return expression.type


def array_type(expression: Expr) -> ArrayType:
    assert isinstance(expression.type, ArrayType)
    return expression.type
