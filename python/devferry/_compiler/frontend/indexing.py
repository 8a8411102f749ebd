"""Subscripts of arrays, records and tuples, and reads and writes of single elements."""

from __future__ import annotations

from dataclasses import replace
from types import EllipsisType

from .. import ir, operators
from ..types import ArrayType, Named, Record, Scalar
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
    integer,
    is_number,
    is_record,
    number,
)
from . import views
from .builder import Builder

# The parts of a `slice` are values.
Item = Value | slice | EllipsisType
Subscript = Item | tuple[Item, ...]


def length(value: Value) -> ir.Expr:
    if isinstance(value, tuple):
        return index(len(value))
    if ir.array_type(array(value)).rank == 0:
        raise Refusal("an array with no axes has no length")
    return views.shape(array(value))[0]


def locate(builder: Builder, base: Value, subscript: Subscript, line: int) -> ir.Place:
    """Finds the element or the part of an array that `base[subscript]` means."""
    indexed = array(base)
    type_ = ir.array_type(indexed)
    if isinstance(subscript, Static) and isinstance(subscript.thing, str):
        return ir.Place(views.field(builder, indexed, subscript.thing), (), line)
    if is_record(indexed) and isinstance(subscript, ir.Expr):
        name = item(builder, tuple(map(Static, field_names(indexed))), _constant(subscript), line)
        return locate(builder, indexed, name, line)

    items = _one_for_each_axis(subscript if isinstance(subscript, tuple) else (subscript,), type_)
    axes = [each for each in items if each is not None]
    picked = {axis: each for axis, each in enumerate(axes) if not isinstance(each, slice)}
    indices = tuple(builder.reusable(views.position(each, "an index")) for each in picked.values())
    is_leading = list(picked) == list(range(len(picked)))
    place = ir.Place(indexed, indices, line, () if is_leading else tuple(picked))
    rest = [each for each in items if each is None or isinstance(each, slice)]
    if all(each == views.WHOLE for each in rest):
        return place
    return ir.Place(views.sliced(builder, view(builder, place), rest), (), line)


def field_names(records: ir.Expr) -> tuple[str, ...]:
    return ir.array_type(records).element.dtype.names or ()


def holds_number(place: ir.Place) -> bool:
    type_ = ir.array_type(place.array)
    return len(place.indices) == type_.rank and not isinstance(type_.element, Record)


def view(builder: Builder, place: ir.Place) -> ir.Expr:
    """The array at `place`, which has no axes if `place` is an element."""
    if not place.indices:
        return place.array
    whole = ir.array_type(place.array)
    type_ = replace(
        whole,
        rank=whole.rank - len(place.indices),
        order="C" if whole.order == "C" and not place.axes else "A",
        is_sliced=whole.is_sliced or bool(place.axes),
    )
    result = builder.temporary(type_)
    builder.emit(ir.Load(result, place))
    return result


def load(builder: Builder, place: ir.Place) -> ir.Expr:
    """Reads the number at `place`, or else takes a view."""
    if not holds_number(place):
        return view(builder, place)
    result = builder.temporary(number_type(place))
    builder.emit(ir.Load(result, place))
    return result


def store(builder: Builder, place: ir.Place, value: Value) -> None:
    check_writable(place)
    builder.emit(ir.Store(place, convert(number(value), number_type(place))))


def number_type(place: ir.Place) -> Scalar:
    element = ir.array_type(place.array).element
    assert isinstance(element, Scalar)
    return element


def check_writable(place: ir.Place) -> None:
    if ir.array_type(place.array).space == "constant":
        raise Refusal("a captured array is constant; pass it as an argument to write to it")


def item(builder: Builder, base: Value, subscript: Subscript, line: int) -> Value:
    if not isinstance(base, tuple):
        return load(builder, locate(builder, base, subscript, line))
    match subscript:
        case slice():
            parts = subscript.start, subscript.stop, subscript.step
            bounds = [None if p == NONE else constant_integer(p, "a tuple's slice") for p in parts]
            if bounds[2] == 0:
                raise Refusal("the step of a slice must not be zero")
            return base[slice(*bounds)]
        case Static(str(name)) if isinstance(base, Named) and name in base.names:
            return base[base.names.index(name)]  # type: ignore[no-any-return]
        case tuple() | EllipsisType():
            raise Refusal("a tuple takes one index or slice")
    position = builder.reusable(integer(subscript, "a tuple's index"))
    if isinstance(position, ir.Const) or not base:
        known = int(position.value.real) if isinstance(position, ir.Const) else 0
        if not -len(base) <= known < len(base):
            raise Refusal(f"index {known} is out of range for {describe(base)}")
        return base[known]
    if not any(map(is_number, base)):
        return _choose_item(builder, base, position, line)
    element = operators.choice_type([number(each) for each in base])
    # A local array provides negative indices and bounds checks.
    place = ir.Place(as_local_array(builder, base, line), (position,), line)
    return convert(load(builder, place), element)


def as_local_array(builder: Builder, items: tuple[Value, ...], line: int) -> ir.Expr:
    """Copies a tuple of numbers to an array."""
    if not items:
        raise Refusal("expected numbers, not an empty tuple")
    element = operators.choice_type([number(each) for each in items]).strong
    type_ = ArrayType(element, 1, "C", "local")
    storage = ir.Storage(type_, builder.temporary(element).name, (len(items),))
    for i, each in enumerate(items):
        store(builder, ir.Place(storage, (index(i),), line), each)
    return storage


def _choose_item(builder: Builder, items: tuple[Value, ...], at: ir.Expr, line: int) -> Value:
    """Indexes a tuple of arrays or of tuples at run time."""
    which = number(item(builder, tuple(map(index, range(len(items)))), at, line))
    chosen = items[0]
    for i, each in enumerate(items[1:], 1):
        branch = ir.If(operators.compare("equal", which, index(i)), [], [])
        chosen = builder.choose(branch, each, chosen)
    return chosen


def _constant(position: ir.Expr) -> ir.Expr:
    return index(constant_integer(position, "the number of a field"))


def _one_for_each_axis(items: tuple[Item, ...], type_: ArrayType) -> list[Value | slice | None]:
    """Spells out the axes that `...` or a short subscript leaves whole. `None` is a new axis."""
    count = sum(each is not ... and each != NONE for each in items)
    if count > type_.rank:
        raise Refusal(f"{count} indices are too many for {type_}")
    if sum(each is ... for each in items) > 1:
        raise Refusal("a subscript can have only one `...`")
    spelled: list[Value | slice | None] = []
    for each in items if any(each is ... for each in items) else (*items, ...):
        if isinstance(each, EllipsisType):
            spelled += [views.WHOLE] * (type_.rank - count)
        else:
            spelled.append(None if each == NONE else each)
    return spelled
