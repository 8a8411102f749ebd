"""Makes every thread of a block reach every barrier, as OpenCL requires.

Divergent control flow around barriers is replaced by predication. A thread that returns, leaves a
loop or takes the other branch does not jump over a barrier. Instead it clears a flag and continues
as an inactive thread, which skips the code between the barriers. If threads may leave a loop at
different times, the loop runs until a vote shows that all of them have left.
"""

from __future__ import annotations

import itertools

from .. import ir
from ..operators import arithmetic, compare, logical_not
from ..types import BOOL, INT64, ArrayType, Scalar
from ..values import Refusal, index
from . import analysis
from .divergence import Divergence, Variance

_TRUE = ir.Const(BOOL, True)
_FALSE = ir.Const(BOOL, False)


def keep_in_lockstep(kernel: ir.Function) -> bool:
    """Rewrites the functions in which threads could miss a barrier. Returns whether any exist."""
    if not analysis.has_barrier(kernel.body):
        return False
    divergence = Divergence(kernel)
    functions = [
        function
        for function in ir.functions(kernel)
        if divergence.takes_inactive(function) or _may_miss_barrier(function, divergence)
    ]
    for function in functions:
        _Rewriter(function, divergence).run()
    return bool(functions)


def _may_miss_barrier(function: ir.Function, divergence: Divergence) -> bool:
    may_have_returned = False
    for statement in ir.walk(function.body):
        if isinstance(statement, ir.If | ir.Loop) and divergence.is_divergent(statement):
            if analysis.has_barrier([statement]):
                return True
            may_have_returned |= ir.Jump("return") in ir.walk([statement])
        elif may_have_returned and analysis.has_barrier([statement]):
            return True
    return False


def _barrier_line(body: list[ir.Statement]) -> int | None:
    lines = (each.line for each in ir.walk_with_callees(body) if isinstance(each, ir.Barrier))
    return next(filter(None, lines), None)


class _Rewriter:
    def __init__(self, function: ir.Function, divergence: Divergence) -> None:
        self._function = function
        self._divergence = divergence
        self._numbers = itertools.count()
        # A stack of flags: the function's own, then one for each enclosing divergent branch, loop
        # and loop iteration. A thread is active only if the last flag is set.
        self._flags = [self._variable(BOOL, "running")]
        # For each jump keyword, an index into `_flags`. The jump clears the flags from there on.
        self._exits = {"return": 0}
        self._has_inactive_threads = divergence.takes_inactive(function)

    def run(self) -> None:
        function, (running,) = self._function, self._flags
        start: list[ir.Statement] = []
        if self._has_inactive_threads:
            function.parameters.append(running)
        else:
            start.append(ir.Assign(running, _TRUE))
        function.body = [*start, *self._block(function.body), ir.Jump("return")]

    def _name(self, role: str) -> str:
        return f"{role}{next(self._numbers)}"

    def _variable(self, type_: Scalar, role: str) -> ir.Var:
        return ir.Var(type_, self._name(role))

    def _block(self, body: list[ir.Statement]) -> list[ir.Statement]:
        rewritten: list[ir.Statement] = []
        for on_all_threads, statements in itertools.groupby(
            ir.flattened(body), self._runs_on_all_threads
        ):
            if on_all_threads:
                rewritten += [new for each in statements for new in self._for_all_threads(each)]
            else:
                rewritten += self._predicated(list(statements))
        return rewritten

    def _runs_on_all_threads(self, statement: ir.Statement) -> bool:
        """Whether inactive threads run `statement` too."""
        match statement:
            case ir.Assign(target):
                return not self._divergence.of(self._function, target)
            case ir.If() | ir.Loop() if not self._divergence.is_divergent(statement):
                return True
            case ir.Jump():
                return len(self._flags) == 1
        return analysis.has_barrier([statement])

    def _for_all_threads(self, statement: ir.Statement) -> list[ir.Statement]:
        match statement:
            case ir.If() if self._divergence.is_divergent(statement):
                return self._linearized(statement)
            case ir.If(condition, if_true, if_false):
                return [ir.If(condition, self._block(if_true), self._block(if_false))]
            case ir.Loop() if self._divergence.is_divergent(statement):
                return self._loop_until_all_leave(statement)
            case ir.Loop(body, counted):
                return [ir.Loop(self._block(body), counted)]
            case ir.Call(targets, callee, passed) if self._divergence.takes_inactive(callee):
                return [ir.Call(targets, callee, (*passed, self._flags[-1]))]
        return [statement]

    def _predicated(self, statements: list[ir.Statement]) -> list[ir.Statement]:
        is_guarded = self._has_inactive_threads or len(self._flags) > 1
        end = ir.Label(self._name("skipped"))
        body = self._without_exits(statements, end, in_own_loop=False)
        if ir.Goto(end) in ir.walk(body):
            body.append(end)
        return [ir.If(self._flags[-1], body, [])] if is_guarded else body

    def _without_exits(
        self, body: list[ir.Statement], end: ir.Label, *, in_own_loop: bool
    ) -> list[ir.Statement]:
        """Replaces each jump out of `body` with code that clears flags and goes to `end`."""
        rewritten: list[ir.Statement] = []
        for statement in ir.flattened(body):
            match statement:
                case ir.If(condition, if_true, if_false):
                    sides = (
                        self._without_exits(side, end, in_own_loop=in_own_loop)
                        for side in (if_true, if_false)
                    )
                    rewritten.append(ir.If(condition, *sides))
                case ir.Loop(inner, counted):
                    inner = self._without_exits(inner, end, in_own_loop=True)
                    rewritten.append(ir.Loop(inner, counted))
                case ir.Jump(keyword) if keyword == "return" or not in_own_loop:
                    self._has_inactive_threads |= keyword == "return"
                    cleared = self._flags[self._exits[keyword] :]
                    rewritten += [*(ir.Assign(flag, _FALSE) for flag in cleared), ir.Goto(end)]
                case _:
                    rewritten.append(statement)
        return rewritten

    def _block_under(self, flags: list[ir.Var], body: list[ir.Statement]) -> list[ir.Statement]:
        outer, self._flags = self._flags, [*self._flags, *flags]
        rewritten = self._block(body)
        self._flags = outer
        return rewritten

    def _linearized(self, branch: ir.If) -> list[ir.Statement]:
        """Runs both sides of a divergent branch in sequence, each under its own flag."""
        lines = _barrier_line(branch.if_true), _barrier_line(branch.if_false)
        if (
            all(lines)
            and self._divergence.of(self._function, branch.condition) == Variance.BY_POSITION
        ):
            # The branches run one after the other, so neither would see the other's writes in time.
            raise Refusal(
                f"a thread's position decides between the `syncthreads()` on line {lines[0]} and "
                f"that on line {lines[1]}; make one call that all threads reach"
            )
        taken, passed = self._variable(BOOL, "taken"), self._variable(BOOL, "passed")
        return [
            ir.Assign(taken, ir.Select(BOOL, self._flags[-1], branch.condition, _FALSE)),
            ir.Assign(passed, ir.Select(BOOL, self._flags[-1], logical_not(taken), _FALSE)),
            *self._block_under([taken], branch.if_true),
            *self._block_under([passed], branch.if_false),
        ]

    def _loop_until_all_leave(self, loop: ir.Loop) -> list[ir.Statement]:
        """Rewrites a divergent loop so that every thread iterates until all have left the loop.

        A thread votes for another iteration by writing that iteration's number to shared memory.
        Iterations alternate between two cells, so that a vote never overwrites an earlier vote that
        a slower thread has yet to read.
        """
        looping, passing = self._variable(BOOL, "looping"), self._variable(BOOL, "passing")
        number, vote = self._variable(INT64, "pass"), self._variable(INT64, "vote")
        name = self._name(f"{self._function.name}_votes")
        cells = ir.Storage(ArrayType(INT64, 1, "C", "shared"), name, (2,))
        cell = ir.Place(cells, (arithmetic("bitwise_and", number, index(1)),), 0)

        outer, depth = self._exits, len(self._flags)
        self._exits = outer | {"break": depth, "continue": depth + 1}
        body = self._block_under([looping, passing], loop.body)
        self._exits = outer
        ballot: list[ir.Statement] = [
            ir.Assign(number, arithmetic("add", number, index(1))),
            ir.If(looping, [ir.Store(cell, number)], []),
            ir.Barrier(),
            ir.Load(vote, cell),
            ir.If(compare("not_equal", vote, number), [ir.Jump("break")], []),
            ir.Assign(passing, looping),
        ]
        return [
            ir.Assign(looping, self._flags[-1]),
            ir.Assign(number, index(0)),
            *(ir.Store(ir.Place(cells, (index(i),), 0), index(0)) for i in range(2)),
            ir.Barrier(),
            ir.Loop([*ballot, *body], counted=False),
        ]
