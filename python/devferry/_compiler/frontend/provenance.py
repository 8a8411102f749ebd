"""Checks that source text is really the text that a function was compiled from.

Python finds a function's source by file name and line number, even if the file has changed since.
"""

from __future__ import annotations
import __future__

import ast
import functools
import types
import warnings
from collections.abc import Iterator


def was_compiled_from(code: types.CodeType, text: str) -> bool:
    """Whether `code` was compiled from `text`, which is a whole file or notebook cell."""
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT | (code.co_flags & __future__.annotations.compiler_flag)
    # A notebook compiles each statement of a cell separately, which can give different bytecode.
    return any(
        (candidate.co_name, candidate.co_firstlineno) == (code.co_name, code.co_firstlineno)
        and _fingerprint(candidate) == _fingerprint(code)
        for by_statement in (False, True)
        for candidate in _compile(text, flags, by_statement)
    )


@functools.lru_cache(maxsize=4)
def _compile(text: str, flags: int, by_statement: bool) -> list[types.CodeType]:
    """Returns the code object of every function in `text`, without running any of it."""
    # Any warnings were already shown when the module was imported.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            body = ast.parse(text).body
            units = [[statement] for statement in body] if by_statement else [body]
            modules = [
                compile(ast.Module(unit, []), "", "exec", flags, dont_inherit=True)
                for unit in units
            ]
        except (SyntaxError, ValueError):
            return []
    return [function for module in modules for function in _nested(module)]


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from _nested(constant)


def _fingerprint(code: types.CodeType) -> tuple[object, ...]:
    """The parts of `code` to compare. Positions are omitted, so comments and layout may change."""
    constants = [
        _fingerprint(c) if isinstance(c, types.CodeType) else repr(c) for c in code.co_consts
    ]
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    return code.co_code, code.co_argcount, names, constants
