"""Divergence analysis: finds where the threads of a block may take different paths."""

from __future__ import annotations

import enum
from collections.abc import Hashable

from .. import ir
from . import analysis


class Variance(enum.IntEnum):
    """How a value differs between the threads of a block."""

    UNIFORM = 0
    MAY_VARY = 1
    BY_POSITION = 2


class Divergence:
    """Which variables, branches and loops may differ between the threads of a block.

    The result for a function covers all its call sites, and the result for a variable covers all
    its assignments.

    A thread is inactive where it passes through code only to reach the barriers in it. An inactive
    thread still assigns the uniform variables, but it accesses no memory, and skips every loop and
    function that has no barrier.
    """

    def __init__(self, kernel: ir.Function) -> None:
        self._written = analysis.written_parameters(kernel)
        # The key is `(function, variable)` for a variable, `id(statement)` for a branch or loop,
        # and the function itself for a function that inactive threads enter. Uniform items are
        # absent.
        self._variances: dict[Hashable, Variance] = {}
        self._function = kernel
        self._has_inactive_threads = False
        functions = ir.functions(kernel)
        before = None
        while before != self._variances:
            before = dict(self._variances)
            for function in functions:
                self._function = function
                self._has_inactive_threads = self.takes_inactive(function)
                self._visit(function.body, [], divergent=False)

    def is_divergent(self, statement: ir.If | ir.Loop) -> bool:
        """Whether it is possible that only some threads take a branch or run a loop iteration."""
        return id(statement) in self._variances

    def takes_inactive(self, function: ir.Function) -> bool:
        """Whether inactive threads may call `function`."""
        return function in self._variances

    def of(self, function: ir.Function, *expressions: ir.Expr) -> Variance:
        variance = Variance.UNIFORM
        for part in (part for each in expressions for part in ir.subexpressions(each)):
            match part:
                case ir.Position(_, "grid" | "threadIdx"):
                    return Variance.BY_POSITION
                case ir.Faulted():
                    variance = max(variance, Variance.MAY_VARY)
                case ir.Var():
                    variance = max(
                        variance, self._variances.get((function, part), Variance.UNIFORM)
                    )
        return variance

    def _widen(self, key: Hashable, *causes: Variance | bool) -> None:
        if variance := Variance(max(self._variances.get(key, Variance.UNIFORM), *causes)):
            self._variances[key] = variance

    def _may_change(self, array: ir.Expr) -> bool:
        type_ = ir.array_type(array)
        return type_.space in ("shared", "local") or bool(type_.parameters & self._written)

    def _visit(self, body: list[ir.Statement], loops: list[ir.Loop], *, divergent: bool) -> None:
        function = self._function
        for statement in body:
            is_skipped = divergent or self._has_inactive_threads
            match statement:
                case ir.Assign(target, value):
                    self._widen((function, target), divergent, self.of(function, value))
                case ir.Load(target, ir.Place(array, indices)):
                    variance = self.of(function, array, *indices)
                    self._widen((function, target), is_skipped, self._may_change(array), variance)
                case ir.Atomic(target):
                    self._widen((function, target), Variance.BY_POSITION)
                case ir.Call(targets, callee, arguments):
                    self._widen(callee, is_skipped and analysis.has_barrier(callee.body))
                    for parameter, argument in zip(callee.parameters, arguments, strict=True):
                        self._widen((callee, parameter), self.of(function, argument))
                    for target, result in zip(targets, callee.results, strict=True):
                        self._widen((function, target), is_skipped, self.of(callee, result))
                case ir.If(condition, if_true, if_false):
                    self._widen(id(statement), divergent, self.of(function, condition))
                    self._visit(if_true + if_false, loops, divergent=self.is_divergent(statement))
                case ir.Loop(inner, counted):
                    # A `while` loop might never terminate if all its threads are inactive.
                    is_safe = counted and analysis.has_barrier(inner)
                    self._widen(id(statement), divergent, is_skipped and not is_safe)
                    self._visit(inner, [*loops, statement], divergent=self.is_divergent(statement))
                case ir.Block(inner):
                    self._visit(inner, loops, divergent=divergent)
                case ir.Jump(keyword) if divergent:
                    self._has_inactive_threads |= keyword == "return"
                    for loop in loops if keyword == "return" else loops[-1:]:
                        self._widen(id(loop), Variance.MAY_VARY)
