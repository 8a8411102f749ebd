"""Finds where the threads of a block may take different paths."""

from __future__ import annotations

import enum
from collections.abc import Hashable

from .. import ir
from . import analysis


class Spread(enum.IntEnum):
    """How a value differs between the threads of a block."""

    NONE = 0
    POSSIBLE = 1
    BY_POSITION = 2


class Divergence:
    """What may differ between threads, over all of a function's calls and a variable's assignments.

    A thread is inert where it only passes through code to reach its barriers. It still assigns the
    uniform variables, but touches no memory and runs no loop or function that lacks a barrier.
    """

    def __init__(self, kernel: ir.Function) -> None:
        self._written = analysis.written_parameters(kernel)
        # Of variables, by function and variable; of branches and loops, by identity; of functions.
        self._spreads: dict[Hashable, Spread] = {}
        self._function = kernel
        self._has_inert_threads = False
        functions = ir.functions(kernel)
        before = None
        while before != self._spreads:
            before = dict(self._spreads)
            for function in functions:
                self._function = function
                self._has_inert_threads = self.takes_inert_threads(function)
                self._visit(function.body, [], divided=False)

    def divides(self, statement: ir.If | ir.Loop) -> bool:
        """Whether only some threads may take a branch, or make a pass of a loop."""
        return id(statement) in self._spreads

    def takes_inert_threads(self, function: ir.Function) -> bool:
        return function in self._spreads

    def of(self, function: ir.Function, *expressions: ir.Expr) -> Spread:
        spread = Spread.NONE
        for part in (part for each in expressions for part in ir.subexpressions(each)):
            match part:
                case ir.Position(_, "grid" | "threadIdx"):
                    return Spread.BY_POSITION
                case ir.Faulted():
                    spread = max(spread, Spread.POSSIBLE)
                case ir.Var():
                    spread = max(spread, self._spreads.get((function, part), Spread.NONE))
        return spread

    def _note(self, key: Hashable, *causes: Spread | bool) -> None:
        if spread := Spread(max(self._spreads.get(key, Spread.NONE), *causes)):
            self._spreads[key] = spread

    def _may_change(self, array: ir.Expr) -> bool:
        type_ = ir.array_type(array)
        return type_.space in ("shared", "local") or bool(type_.parameters & self._written)

    def _visit(self, body: list[ir.Statement], loops: list[ir.Loop], *, divided: bool) -> None:
        function = self._function
        for statement in body:
            is_skipped = divided or self._has_inert_threads
            match statement:
                case ir.Assign(target, value):
                    self._note((function, target), divided, self.of(function, value))
                case ir.Load(target, ir.Place(array, indices)):
                    spread = self.of(function, array, *indices)
                    self._note((function, target), is_skipped, self._may_change(array), spread)
                case ir.Atomic(target):
                    self._note((function, target), Spread.BY_POSITION)
                case ir.Call(targets, callee, arguments):
                    self._note(callee, is_skipped and analysis.has_barrier(callee.body))
                    for parameter, argument in zip(callee.parameters, arguments, strict=True):
                        self._note((callee, parameter), self.of(function, argument))
                    for target, result in zip(targets, callee.results, strict=True):
                        self._note((function, target), is_skipped, self.of(callee, result))
                case ir.If(condition, if_true, if_false):
                    self._note(id(statement), divided, self.of(function, condition))
                    self._visit(if_true + if_false, loops, divided=self.divides(statement))
                case ir.Loop(inner, counted):
                    # A `while` loop need not end if all its threads are inert.
                    is_safe = counted and analysis.has_barrier(inner)
                    self._note(id(statement), divided, is_skipped and not is_safe)
                    self._visit(inner, [*loops, statement], divided=self.divides(statement))
                case ir.Block(inner):
                    self._visit(inner, loops, divided=divided)
                case ir.Jump(keyword) if divided:
                    self._has_inert_threads |= keyword == "return"
                    for loop in loops if keyword == "return" else loops[-1:]:
                        self._note(id(loop), Spread.POSSIBLE)
