"""Adds a second form of the kernel, for PoCL, which is a single loop around a single barrier.

PoCL gives wrong results, or crashes, if a barrier is inside a branch or inside a loop with several
entries or exits, even if all threads take the same path. In the second form, a thread that reaches
one of the original barriers records that barrier's number and jumps to the end of the loop. On the
next iteration it skips ahead to where it stopped.

A function that contains a barrier is inlined at each call site. If nested calls would make too many
copies, each such function is placed once after the kernel's own code instead. The call and the
return then each take one iteration of the loop.

The `lockstep` pass must run first, so that every thread reaches every barrier.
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

# The number of the barrier at which the thread will resume, 0 while it is running, or -1 once it
# has finished. It is volatile so that the optimizer cannot rebuild the original control flow.
_RESUME = ir.Var(INT64, "resume", volatile=True)
_IS_RUNNING = compare("equal", _RESUME, index(0))
_WAIT = ir.Label("wait")

_MAX_COPIES = 64
# Out-of-line functions are numbered from here, above every barrier number, so that a thread on its
# way to a function skips all the code before it.
_FIRST_FUNCTION = 2**30

_SafetyCache = dict[tuple[ir.Function, bool], bool]


def add_form_with_one_barrier(kernel: ir.Function, *, has_inactive_threads: bool) -> None:
    """Adds the second form, unless the kernel's barriers follow one of the common patterns.

    PoCL compiles those patterns correctly, and runs them faster in their original form.
    """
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
    """Whether PoCL compiles the barriers in `body` correctly.

    No barrier may be inside a branch. A barrier may be inside at most one loop, and the loop's test
    must be its only exit.
    """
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
    """Counts the jumps that leave `body`."""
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
    """Counts the function bodies that inlining would copy into `function`."""
    if function not in known:
        known[function] = 0
        for statement in ir.walk(function.body):
            if isinstance(statement, ir.Call) and analysis.has_barrier([statement]):
                known[function] += 1 + _count_copies(statement.function, known)
    return known[function]


def _caller(function: ir.Function) -> ir.Var:
    """The variable that holds the number of the call site to which `function` returns.

    One variable for each function is enough, because there is no recursion.
    """
    return ir.Var(INT64, f"{function.name}_caller", volatile=True)


def _jump_to(number: ir.Expr) -> list[ir.Statement]:
    return [ir.Assign(_RESUME, number), ir.Goto(_WAIT)]


def _resume_at(number: ir.Expr) -> ir.Statement:
    return ir.If(compare("equal", _RESUME, number), [ir.Assign(_RESUME, index(0))], [])


def _renamed(node: Any, prefix: str) -> Any:
    """Copies a piece of IR, adding `prefix` to the name of each variable and label."""
    if isinstance(node, ir.Var | ir.Label):
        return dataclasses.replace(node, name=prefix + node.name)
    if isinstance(node, list | tuple):
        return type(node)(_renamed(item, prefix) for item in node)
    if isinstance(node, ir.Statement | ir.Expr | ir.Place) and not isinstance(node, ir.Storage):
        return type(node)(**{name: _renamed(part, prefix) for name, part in vars(node).items()})
    return node


class _Rewriter:
    def __init__(self, out_of_line: list[ir.Function]) -> None:
        """The functions in `out_of_line` are not inlined."""
        self._entries = {each: index(i) for i, each in enumerate(out_of_line, _FIRST_FUNCTION)}
        self._calls = itertools.count()
        self._barriers = 0

    def inlined(self, function: ir.Function, prefix: str) -> list[ir.Statement]:
        """Returns the body of `function`, inlining the callees that contain a barrier."""
        end = ir.Label(f"{prefix}end")
        return [*self._without_calls(_renamed(function.body, prefix), end), end]

    def epilogue(self) -> list[ir.Statement]:
        """The code after the kernel's body. It ends the thread and holds out-of-line functions."""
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
        """Numbers the barriers and out-of-line calls in source order, and makes them resumable."""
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
