"""Gives a kernel a second form, which is one loop around one barrier.

PoCL gives wrong results, or crashes, for barriers in branches and in loops with several ways in or
out, even if all threads agree. In this form a thread that comes to a barrier notes its number and
goes to the end of the loop. On the next pass it skips ahead to where it stopped.

A function with a barrier is copied into each call. Where calls within calls would make too many
copies, it stands once after the kernel's own code, and the call and the return each take a pass.

The threads must be in lockstep already.
"""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

from .. import ir
from ..operators import compare
from ..types import BOOL, INT64
from ..values import index
from . import analysis

# The number of the barrier that a thread is on its way back to, 0 if none, or -1 at its end. It is
# volatile so that the optimizer cannot restore the paths of the first form.
_RESUME = ir.Var(INT64, "resume", volatile=True)
_IS_RUNNING = compare("equal", _RESUME, index(0))
_WAIT = ir.Label("wait")

_MAX_COPIES = 64
# Functions are numbered from here, above every barrier, so that a thread skips all code before one.
_FIRST_FUNCTION = 2**30

_SafetyCache = dict[tuple[ir.Function, bool], bool]


def add_form_with_one_barrier(kernel: ir.Function, *, has_inactive_threads: bool) -> None:
    """Leaves alone the usual shapes, which PoCL gets right and runs faster as they are."""
    if _is_pocl_safe(kernel.body, {}, allows_loops=not has_inactive_threads):
        return
    out_of_line = []
    if _count_copies(kernel, {}) > _MAX_COPIES:
        out_of_line = [each for each in ir.functions(kernel)[1:] if analysis.has_barrier(each.body)]
    rewriter = _Rewriter(out_of_line)
    main_loop = ir.Loop(
        [
            *rewriter.resumable(rewriter.inlined(kernel, "")),
            *rewriter.epilogue(),
            _WAIT,
            ir.Barrier(),
            ir.If(compare("less", _RESUME, index(0)), [ir.Jump("break")], []),
        ],
        counted=False,
    )
    form: list[ir.Statement] = [ir.Assign(_RESUME, index(0)), main_loop]
    kernel.body = [ir.If(ir.Defined("DV_WANTS_ONE_BARRIER"), form, kernel.body)]


def _is_pocl_safe(body: list[ir.Statement], known: _SafetyCache, *, allows_loops: bool) -> bool:
    """Whether every barrier is outside branches, and at most in a loop that only its test ends."""
    may_have_left = False
    for statement in ir.flattened(body):
        if not analysis.has_barrier([statement]):
            may_have_left |= _count_exits([statement]) > 0
            continue
        match statement:
            case ir.Call(_, callee):
                if (key := (callee, allows_loops)) not in known:
                    known[key] = _is_pocl_safe(callee.body, known, allows_loops=allows_loops)
                is_safe = known[key]
            case ir.Loop(inner) if allows_loops and _count_exits(inner) == 1:
                split = next(i for i, each in enumerate(inner, 1) if _count_exits([each]))
                head, rest = inner[:split], inner[split:]
                is_safe = not analysis.has_barrier(head)
                is_safe = is_safe and _is_pocl_safe(rest, known, allows_loops=False)
            case _:
                is_safe = isinstance(statement, ir.Barrier)
        if may_have_left or not is_safe:
            return False
    return True


def _count_exits(body: list[ir.Statement]) -> int:
    """The jumps that lead out of `body`."""
    count = 0
    for statement in ir.flattened(body):
        match statement:
            case ir.If(_, if_true, if_false):
                count += _count_exits(if_true + if_false)
            case ir.Loop(inner):
                count += sum(each == ir.Jump("return") for each in ir.walk(inner))
            case ir.Jump():
                count += 1
    return count


def _count_copies(function: ir.Function, known: dict[ir.Function, int]) -> int:
    """The bodies that inlining would add to `function`."""
    if function not in known:
        known[function] = 0
        for statement in ir.walk(function.body):
            if isinstance(statement, ir.Call) and analysis.has_barrier([statement]):
                known[function] += 1 + _count_copies(statement.function, known)
    return known[function]


def _caller(function: ir.Function) -> ir.Var:
    """The number of the call to which `function` returns. One is enough, as none recurses."""
    return ir.Var(INT64, f"{function.name}_caller", volatile=True)


def _jump_to(number: ir.Expr) -> list[ir.Statement]:
    return [ir.Assign(_RESUME, number), ir.Goto(_WAIT)]


def _resume_at(number: ir.Expr) -> ir.Statement:
    return ir.If(compare("equal", _RESUME, number), [ir.Assign(_RESUME, index(0))], [])


def _renamed(node: Any, prefix: str) -> Any:
    """A copy of a piece of the IR, with `prefix` before its variables' and labels' names."""
    if isinstance(node, ir.Var | ir.Label):
        return dataclasses.replace(node, name=prefix + node.name)
    if isinstance(node, list | tuple):
        return type(node)(_renamed(item, prefix) for item in node)
    if isinstance(node, ir.Statement | ir.Expr | ir.Place) and not isinstance(node, ir.Storage):
        return type(node)(**{name: _renamed(part, prefix) for name, part in vars(node).items()})
    return node


class _Rewriter:
    def __init__(self, out_of_line: list[ir.Function]) -> None:
        """The functions in `apart` are not inlined."""
        self._entries = {each: index(i) for i, each in enumerate(out_of_line, _FIRST_FUNCTION)}
        self._calls = itertools.count()
        self._barriers = 0

    def inlined(self, function: ir.Function, prefix: str) -> list[ir.Statement]:
        """Its body, with that of each function that has a barrier in place of the call."""
        end = ir.Label(f"{prefix}end")
        return [*self._without_calls(_renamed(function.body, prefix), end), end]

    def epilogue(self) -> list[ir.Statement]:
        """What follows the kernel's own code."""
        if not self._entries:
            return [ir.Assign(_RESUME, index(-1))]
        epilogue: list[ir.Statement] = [ir.If(_IS_RUNNING, _jump_to(index(-1)), [])]
        for function, entry in self._entries.items():
            epilogue += [
                _resume_at(entry),
                *self.resumable(self.inlined(function, f"{function.name}_")),
                ir.If(_IS_RUNNING, _jump_to(_caller(function)), []),
            ]
        return epilogue

    def _without_calls(self, body: list[ir.Statement], end: ir.Label) -> list[ir.Statement]:
        rewritten: list[ir.Statement] = []
        for statement in ir.flattened(body):
            match statement:
                case ir.Call(targets, callee, arguments) if analysis.has_barrier(callee.body):
                    is_outlined = callee in self._entries
                    prefix = f"{callee.name}_" if is_outlined else f"call{next(self._calls)}_"
                    rewritten += map(ir.Assign, _renamed(callee.parameters, prefix), arguments)
                    rewritten += [statement] if is_outlined else self.inlined(callee, prefix)
                    rewritten += map(ir.Assign, targets, _renamed(callee.results, prefix))
                case ir.If(condition, if_true, if_false):
                    sides = (self._without_calls(side, end) for side in (if_true, if_false))
                    rewritten.append(ir.If(condition, *sides))
                case ir.Loop(inner, counted):
                    rewritten.append(ir.Loop(self._without_calls(inner, end), counted))
                case ir.Jump("return"):
                    rewritten.append(ir.Goto(end))
                case _:
                    rewritten.append(statement)
        return rewritten

    def resumable(self, body: list[ir.Statement]) -> list[ir.Statement]:
        def is_skipped(statement: ir.Statement) -> bool:
            return not isinstance(statement, ir.Label) and not analysis.has_barrier([statement])

        rewritten: list[ir.Statement] = []
        for skipped, statements in itertools.groupby(body, is_skipped):
            if skipped:
                rewritten.append(ir.If(_IS_RUNNING, list(statements), []))
            else:
                rewritten += [new for each in statements for new in self._resumable_statement(each)]
        return rewritten

    def _resumable_statement(self, statement: ir.Statement) -> list[ir.Statement]:
        """Barriers, and the calls that are left, are numbered in the order of the source."""
        match statement:
            case ir.Barrier():
                self._barriers += 1
                own = index(self._barriers)
                return [ir.If(_IS_RUNNING, _jump_to(own), []), _resume_at(own)]
            case ir.Call(_, callee):
                self._barriers += 1
                own = index(self._barriers)
                call = [ir.Assign(_caller(callee), own), *_jump_to(self._entries[callee])]
                return [ir.If(_IS_RUNNING, call, []), _resume_at(own)]
            case ir.If(condition, if_true, if_false):
                if_true = self.resumable(if_true)
                enters = ir.Select(BOOL, _IS_RUNNING, condition, self._runs_or_resumes_above())
                return [ir.If(enters, if_true, self.resumable(if_false))]
            case ir.Loop(inner, counted):
                loop = ir.Loop(self.resumable(inner), counted)
                return [ir.If(self._runs_or_resumes_above(), [loop], [])]
        return [statement]

    def _runs_or_resumes_above(self) -> ir.Expr:
        return compare("less_equal", _RESUME, index(self._barriers))
