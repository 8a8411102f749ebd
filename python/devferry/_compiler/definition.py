"""A decorated function as plain data, and the stored form of that data.

A definition holds the function's source text, and the values that its free names had when it was
decorated. The stored form is JSON, and arrays in it are little-endian, as every supported host
is. Its tags and symbol names must never change.
"""

from __future__ import annotations

import ast
import base64
import math
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import numpy as np

from .signatures import element_named
from .types import Named, element_type

FunctionNode = ast.FunctionDef | ast.Lambda


@dataclass(frozen=True)
class Symbol:
    """Something that the compiler knows by name, such as "math.sqrt" or "dtype.float32"."""

    name: str


@dataclass(frozen=True)
class Unusable:
    """A captured name that kernels cannot use. It is an error only if compiled code reaches it."""

    reason: str


@dataclass(eq=False)
class Definition:
    """A captured function. `source` is one `def` or `lambda` that starts on `line` of `filename`.

    `constants` maps dotted names to numbers, strings, `None`, NumPy scalars and arrays, symbols,
    definitions and tuples of these, which may be `Named`.
    The default value of parameter `p` has the key "p=".
    """

    name: str
    source: str
    filename: str
    line: int
    constants: dict[str, object]
    signatures: tuple[str, ...] = ()
    function: FunctionType | None = field(default=None, repr=False)  # It is not stored.
    _tree: FunctionNode | None = field(default=None, repr=False)

    @property
    def tree(self) -> FunctionNode:
        """The syntax tree, with the file's line numbers."""
        if self._tree is None:
            self._tree = parse_function(self.source, self.line)
        return self._tree

    @property
    def docstring(self) -> str | None:
        return ast.get_docstring(self.tree) if isinstance(self.tree, ast.FunctionDef) else None

    def source_line(self, line: int) -> str:
        lines = self.source.split("\n")
        return lines[line - self.line].strip() if 0 <= line - self.line < len(lines) else ""


def parse_function(source: str, line: int) -> FunctionNode:
    """Parses one function at any indentation. Raises `SyntaxError` if `source` is anything else."""
    node: ast.AST
    if source.startswith("lambda"):
        node = ast.parse(f"(\n{source}\n)", mode="eval").body
    elif source[:1].isspace():
        # Wrap the source in a block instead of dedenting it. Dedenting would either change the
        # contents of a multi-line string or fail because of one.
        block = ast.parse(f"if 1:\n{source}").body[0]
        node = block.body[0] if isinstance(block, ast.If) else block
    else:
        node = ast.parse(f"\n{source}")
        node = node.body[0] if node.body else node
    if not isinstance(node, FunctionNode):
        raise SyntaxError("expected a plain `def` or a `lambda`")
    return ast.increment_lineno(node, line - 2)


def encode(root: Definition) -> list[dict[str, Any]]:
    """Returns one record each for `root` and the functions that it calls, callees first."""
    records: list[dict[str, Any]] = []
    positions: dict[Definition, int] = {}

    def position_of(definition: Definition) -> int:
        if definition not in positions:
            constants = {name: value_of(value) for name, value in definition.constants.items()}
            positions[definition] = len(records)
            records.append(
                {
                    "name": definition.name,
                    "source": definition.source,
                    "filename": definition.filename,
                    "line": definition.line,
                    "constants": constants,
                    "signatures": list(definition.signatures),
                }
            )
        return positions[definition]

    def value_of(value: object) -> list[Any]:
        match value:
            case np.ndarray() | np.generic():
                data = np.asarray(value).tobytes()
                tag = "array" if isinstance(value, np.ndarray) else "scalar"
                return [
                    tag,
                    str(element_type(value.dtype)),
                    value.shape,
                    base64.b64encode(data).decode(),
                ]
            case None | bool() | str():
                return ["plain", value]
            case int():
                return ["int", hex(value)]
            case float():
                return ["float", value.hex()]
            case complex():
                return ["complex", value.real.hex(), value.imag.hex()]
            case Named():
                return ["named", value.head, value.names, [value_of(item) for item in value]]
            case tuple():
                return ["tuple", [value_of(item) for item in value]]
            case Symbol(name):
                return ["symbol", name]
            case Unusable(reason):
                return ["unusable", reason]
        assert isinstance(value, Definition)
        return ["function", position_of(value)]

    position_of(root)
    return records


def decode(records: list[dict[str, Any]]) -> Definition:
    """The inverse of `encode`. Malformed data raises `ValueError`, `TypeError` or `LookupError`."""
    definitions: list[Definition] = []

    def value_of(record: list[Any]) -> object:
        match record:
            case ["array" | "scalar" as tag, str(name), list(shape), str(data)]:
                if (element := element_named(name)) is None:
                    raise ValueError(f"a constant has the unknown type {name!r}")
                stored = np.frombuffer(base64.b64decode(data), element.dtype)
                if stored.size != math.prod(shape):
                    raise ValueError("a constant array has the wrong size")
                array = stored.copy().reshape(shape)
                return array if tag == "array" else array[()]
            case ["plain", None | bool() | str() as plain]:
                return plain
            case ["int", str(digits)]:
                return int(digits, 16)
            case ["float", str(digits)]:
                return float.fromhex(digits)
            case ["complex", str(real), str(imag)]:
                return complex(float.fromhex(real), float.fromhex(imag))
            case ["tuple", list(items)]:
                return tuple(value_of(item) for item in items)
            case ["named", str(head), list(names), list(items)] if len(names) == len(items):
                return Named(head, map(str, names), map(value_of, items))
            case ["symbol", str(name)]:
                return Symbol(name)
            case ["unusable", str(reason)]:
                return Unusable(reason)
            case ["function", int(position)]:
                return definitions[position]
        raise ValueError(f"a constant has the unknown form {str(record)[:40]}")

    for record in records:
        match record:
            case {
                "name": str(name),
                "source": str(source),
                "filename": str(filename),
                "line": int(line),
                "constants": dict(constants),
                "signatures": list(signatures),
            }:
                values = {key: value_of(value) for key, value in constants.items()}
                declared = tuple(map(str, signatures))
                definitions.append(Definition(name, source, filename, line, values, declared))
            case _:
                raise ValueError("a function lacks one of its fields")
    return definitions[-1]
