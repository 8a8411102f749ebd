"""Builds a `Definition` from a Python function or from source text, without running that code."""

from __future__ import annotations

import ast
import builtins
import contextlib
import enum
import inspect
import sys
import textwrap
import types
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from devferry import _core
from devferry._errors import CompileError

from ..definition import Definition, FunctionNode, Symbol, Unusable, parse_function
from ..symbols import Intrinsic, symbol_for
from ..types import Named, Record, element_type
from . import scopes
from .provenance import was_compiled_from

# The smallest constant memory that OpenCL allows a device to have.
_MAX_CONSTANT_BYTES = 64 * 1024
_TEXT_FILENAME = "<source text>"


def capture_function(function: types.FunctionType) -> Definition:
    code = function.__code__
    with _catch_too_deep(f"{code.co_filename}:{code.co_firstlineno}: in {function.__name__}"):
        return _capture_function(function)


def capture_text(text: str, namespace: Mapping[str, object]) -> Definition:
    """Captures the last function in `text`. Imports, constants and functions may precede it."""
    with _catch_too_deep(_TEXT_FILENAME):
        return _capture_text(text, namespace)


@contextlib.contextmanager
def _catch_too_deep(place: str) -> Iterator[None]:
    """Turns a stack overflow into a `CompileError`. Python's parser reports it as `MemoryError`."""
    try:
        yield
    except (RecursionError, MemoryError):
        raise CompileError(f"{place}: an expression or constant is nested too deeply") from None


def _capture_function(function: types.FunctionType) -> Definition:
    code = function.__code__
    try:
        if not was_compiled_from(code, "".join(inspect.findsource(code)[0])):
            raise CompileError(
                f"{code.co_filename}:{code.co_firstlineno}: the source there is not what "
                f"{function.__qualname__!r} was made from: the file has changed since it was "
                "imported, or an import hook rewrote the function. Import it again, or pass its "
                "source text instead of the function."
            )
        source, line = _lambda_source(code) if code.co_name == "<lambda>" else _def_source(code)
        tree = parse_function(source, line)
    except OSError as error:
        raise CompileError(
            f"cannot find the source of {function.__qualname__!r}, defined in "
            f"{code.co_filename}: {error}. Pass its source text instead of the function."
        ) from None
    except SyntaxError as error:
        raise CompileError(
            f"{code.co_filename}:{code.co_firstlineno}: cannot compile "
            f"{function.__qualname__!r}: {error.msg}"
        ) from None

    closure: dict[str, object] = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        closure[name] = _undefined(name)
        with contextlib.suppress(ValueError):
            closure[name] = cell.cell_contents
    constants = _constants(tree, ChainMap(closure, function.__globals__, vars(builtins)))
    defaults = reversed(function.__defaults__ or ())
    for name, value in zip(reversed(scopes.parameter_names(tree)), defaults, strict=False):
        constants[f"{name}="] = _freeze(value, f"the default of {name}")
    return Definition(
        function.__name__, source, code.co_filename, line, constants, function=function
    )


def _capture_text(text: str, namespace: Mapping[str, object]) -> Definition:
    text = textwrap.dedent(text)
    try:
        module = ast.parse(text)
    except SyntaxError as error:
        raise CompileError(f"{_TEXT_FILENAME}:{error.lineno}: {error.msg}") from None

    scope = ChainMap({}, dict(namespace), vars(builtins))
    lines = text.split("\n")
    definition = None
    for node in module.body:
        match node:
            case ast.FunctionDef():
                scope[node.name] = _undefined(node.name)
                constants = _constants(node, scope)
                for name, default in scopes.default_nodes(node).items():
                    constants[f"{name}="] = _freeze(_evaluate(default, scope), name)
                source = "\n".join(lines[node.lineno - 1 : node.end_lineno]) + "\n"
                definition = Definition(node.name, source, _TEXT_FILENAME, node.lineno, constants)
                scope[node.name] = definition
            case ast.Import() | ast.ImportFrom():
                scope.update(_imported(node))
            case ast.Assign([ast.Name(name)], value):
                scope[name] = _evaluate(value, scope)
            case ast.Expr(ast.Constant(str())):
                pass
            case _:
                raise CompileError(
                    f"{_TEXT_FILENAME}:{node.lineno}: source text may hold only imports, constants "
                    f"and functions, not `{lines[node.lineno - 1].strip()}`"
                )
    if definition is None:
        raise CompileError(f"{_TEXT_FILENAME}: it defines no function")
    return definition


def _def_source(code: types.CodeType) -> tuple[str, int]:
    lines, first = inspect.getsourcelines(code)
    # Drop the decorators: they have already run, and may contain arbitrary code.
    skipped = parse_function("".join(lines), first).lineno - first
    return "".join(lines[skipped:]), first + skipped


def _lambda_source(code: types.CodeType) -> tuple[str, int]:
    text = "".join(inspect.findsource(code)[0])
    candidates = [
        node
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno
    ]
    if len(candidates) != 1:
        raise OSError(f"line {code.co_firstlineno} holds {len(candidates)} lambdas")
    return ast.get_source_segment(text, candidates[0]) or "", code.co_firstlineno


def _imported(node: ast.Import | ast.ImportFrom) -> dict[str, object]:
    """Resolves an import from modules that are already loaded, so that it never runs any code."""
    names: dict[str, object] = {}
    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            value = getattr(sys.modules.get(node.module or ""), alias.name, None)
            name = alias.asname or alias.name
        else:
            name = alias.asname or alias.name.partition(".")[0]
            value = sys.modules.get(alias.name if alias.asname else name)
        if value is None:
            raise CompileError(
                f"{_TEXT_FILENAME}:{node.lineno}: `{ast.unparse(node)}` names something that this "
                "process has not imported"
            )
        names[name] = value
    return names


def _evaluate(node: ast.expr, scope: Mapping[str, object]) -> object:
    if path := scopes.dotted_path(node):
        return _resolve(path, scope)[1]
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        raise CompileError(
            f"{_TEXT_FILENAME}:{node.lineno}: `{ast.unparse(node)}` is not a literal or a name"
        ) from None


def _constants(tree: FunctionNode, scope: Mapping[str, object]) -> dict[str, object]:
    return dict(_resolve(path, scope) for path in scopes.free_paths(tree))


def _resolve(path: tuple[str, ...], scope: Mapping[str, object]) -> tuple[str, object]:
    """Follows a dotted path through modules and other objects, and stops at the first value.

    Returns the part of the path that was followed, and the frozen value.
    """
    name = path[0]
    value = scope.get(name, _undefined(name))
    for attribute in path[1:]:
        is_value = isinstance(value, np.ndarray | np.generic | int | float | complex | Unusable)
        if (is_value and not isinstance(value, enum.Enum)) or isinstance(value, Intrinsic | Symbol):
            break
        name = f"{name}.{attribute}"
        try:
            value = getattr(value, attribute)
        except AttributeError as error:
            value = Unusable(f"`{name}` does not exist: {error}")
    return name, _freeze(value, name)


def _undefined(name: str) -> Unusable:
    return Unusable(
        f"`{name}` was not defined when the function was decorated; define constants and device "
        "functions first. A function cannot call itself: kernels have no recursion"
    )


def _freeze(value: object, name: str) -> object:
    """A snapshot of `value`, in one of the forms that `Definition.constants` holds."""
    if value is None or isinstance(value, Definition | Symbol | Unusable):
        return value
    if _core.is_masked(value):
        return Unusable(f"`{name}` is a masked array, whose mask a kernel would ignore")
    if isinstance(value, np.ndarray | np.generic):
        return _freeze_array(value, name)
    plain: type[Any]
    for plain in (bool, int, float, complex, str):
        if isinstance(value, plain):
            return plain(value)
    if isinstance(value, enum.Enum):
        return Named(f"enum {type(value).__name__}", ["value"], [_freeze(value.value, name)])
    if isinstance(value, enum.EnumMeta):
        members: Mapping[str, object] = value.__members__
        return Named(
            f"tuple {value.__name__}", members, (_freeze(m, name) for m in members.values())
        )
    if isinstance(value, tuple):
        items = tuple(_freeze(item, f"{name}[{i}]") for i, item in enumerate(value))
        fields = getattr(value, "_fields", None)
        return items if fields is None else Named(f"tuple {type(value).__name__}", fields, items)
    if symbol := symbol_for(value):
        return symbol
    if isinstance(definition := getattr(value, "_definition", None), Definition):
        return definition
    if isinstance(value, types.FunctionType):
        return Unusable(
            f"`{name}` is a Python function; a kernel can call it only if it is decorated with "
            "`jit(device=True)`"
        )
    if callable(value):
        return Unusable(f"`{name}` is not one of the functions that kernels can call")
    return Unusable(
        f"`{name}` is a {type(value).__name__}; a kernel can capture only numbers, tuples, enums, "
        "small NumPy arrays, types and device functions"
    )


def _freeze_array(value: np.ndarray[Any, Any] | np.generic, name: str) -> object:
    if (element := element_type(value.dtype)) is None:
        return Unusable(f"`{name}` has the type {value.dtype}, which kernels lack")
    if value.nbytes > _MAX_CONSTANT_BYTES:
        return Unusable(
            f"`{name}` has {value.nbytes} bytes, but a constant array has at most "
            f"{_MAX_CONSTANT_BYTES}; pass it as an argument"
        )
    # Padding stays zero, so that equal constants give equal source.
    frozen = np.zeros(value.shape, element.dtype)
    frozen[...] = value
    return frozen if isinstance(element, Record) else frozen[()]
