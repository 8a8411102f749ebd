"""Converts signatures, which the C++ core parses, to the compiler's types."""

from __future__ import annotations

from dataclasses import dataclass

from devferry import _core

from .types import SCALAR_CODES, ArrayType, Scalar, Type


@dataclass(frozen=True)
class Signature:
    """A parsed signature. `result` is a type, "void", or `None` if the text omits it."""

    result: Type | str | None
    parameters: tuple[Type, ...]
    modes: tuple[str, ...]


def parse(text: str) -> Signature:
    result, parameters = _core.parse_signature(text)

    def type_of(dtype: str, form: str, rank: int, order: str) -> Type:
        if dtype not in SCALAR_CODES or form == "pointer":
            what = "a pointer" if form == "pointer" else dtype
            raise TypeError(
                f"a compiled Python function cannot take {what}: it takes numbers and arrays of "
                f"{', '.join(SCALAR_CODES)}"
            )
        return ArrayType(Scalar(dtype), rank, order) if form == "array" else Scalar(dtype)

    return Signature(
        type_of(*result[:4]) if isinstance(result, tuple) else result,
        tuple(type_of(*parameter[:4]) for parameter in parameters),
        tuple(parameter[4] for parameter in parameters),
    )
