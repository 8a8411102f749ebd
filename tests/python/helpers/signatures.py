"""Signatures as text, without types, and whether one accepts every call that another does."""

import ast
import inspect
from inspect import Parameter

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIABLE = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_PLACEMENT = ("device", "queue", "allocator", "kind")


def signatures_of(function):
    """The signature of a function, method or class, in the list that frozen releases hold."""
    return [_spell(inspect.signature(function).parameters.values())]


def accepts(new, old):
    """Whether every call that is valid for `old` is valid for `new`, with the same meaning."""
    old, new = _parse(f"def f{old}"), _parse(f"def f{new}")
    old_positions, new_positions = ([p for p in ps if p.kind in _POSITIONAL] for ps in (old, new))
    unmatched = {parameter.name: parameter for parameter in new}
    for position, was in enumerate(old):
        if was.kind in _POSITIONAL:
            found = new_positions[position : position + 1]
            if was.kind == was.POSITIONAL_OR_KEYWORD:
                found = [p for p in found if (p.name, p.kind) == (was.name, was.kind)]
        elif was.kind == was.KEYWORD_ONLY:
            by_name = (was.KEYWORD_ONLY, was.POSITIONAL_OR_KEYWORD)
            found = [p for p in unmatched.values() if p.name == was.name and p.kind in by_name]
        elif was.kind == was.VAR_POSITIONAL and len(new_positions) > len(old_positions):
            return False
        else:
            found = [p for p in new if p.kind == was.kind]
        if not found:
            return False
        if was.default is not was.empty and repr(was.default) != repr(found[0].default):
            return False
        del unmatched[found[0].name]
    return all(p.default is not p.empty or p.kind in _VARIABLE for p in unmatched.values())


def _literal(source):
    """Evaluates a default. One that is not a literal, such as a sentinel, becomes `...`."""
    try:
        return ast.literal_eval(source)
    except (ValueError, SyntaxError):
        return ...


def _parse(head):
    arguments = ast.parse(f"{head}: ...").body[0].args
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    for defaults in (arguments.defaults, arguments.kw_defaults):
        defaults[:] = [node and ast.Constant(_literal(node)) for node in defaults]
    return [*inspect.signature(eval(f"lambda {ast.unparse(arguments)}: 0")).parameters.values()]


def _spell(parameters):
    plain = []
    for each in parameters:
        if (each.name, each.kind) == ("placement", each.VAR_KEYWORD):
            plain += [Parameter(name, each.KEYWORD_ONLY, default=None) for name in _PLACEMENT]
        else:
            default = each.empty if each.default is each.empty else _literal(repr(each.default))
            plain.append(Parameter(each.name, each.kind, default=default))
    return str(inspect.Signature(plain))
