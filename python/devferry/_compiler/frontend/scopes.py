"""Which names a function binds, and which it takes from outside."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from ..definition import FunctionNode


def body_of(function: FunctionNode) -> list[ast.stmt]:
    if isinstance(function, ast.FunctionDef):
        return function.body
    return [ast.copy_location(ast.Return(function.body), function.body)]


def parameter_names(function: FunctionNode) -> list[str]:
    return [argument.arg for argument in function.args.posonlyargs + function.args.args]


def default_nodes(function: FunctionNode) -> dict[str, ast.expr]:
    names = parameter_names(function)
    defaults = function.args.defaults
    return dict(zip(names[len(names) - len(defaults) :], defaults, strict=True))


def assigned_names(nodes: Iterable[ast.AST]) -> set[str]:
    names: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif not isinstance(node, ast.Lambda):
            names |= assigned_names(ast.iter_child_nodes(node))
    return names


def mentioned_names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def local_names(function: FunctionNode) -> set[str]:
    return set(parameter_names(function)) | assigned_names(body_of(function))


def dotted_path(node: ast.AST) -> tuple[str, ...] | None:
    """`("a", "b")` for the expression `a.b`."""
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute) and (base := dotted_path(node.value)):
        return (*base, node.attr)
    return None


def free_paths(function: FunctionNode) -> list[tuple[str, ...]]:
    """The dotted names that the body reads from enclosing scopes, sorted."""
    bound = local_names(function)
    return sorted({path for path in _paths(body_of(function)) if path[0] not in bound})


def _paths(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, ...]]:
    for node in nodes:
        if path := dotted_path(node):
            yield path
        elif isinstance(node, FunctionNode):
            yield from free_paths(node)
            yield from _paths(node.args.defaults)
        else:
            yield from _paths(ast.iter_child_nodes(node))
