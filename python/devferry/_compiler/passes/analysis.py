"""Facts about a lowered kernel that its launch depends on."""

from __future__ import annotations

from collections import Counter

from .. import ir

# A function's arguments can depend on the grid axes in exponentially many combinations. The inner
# axis affects only speed, so after this many combinations, further calls reuse the first call's
# votes.
_MAX_CALL_CONTEXTS = 16

# For each function, its votes, keyed by the grid axes that each of its arguments depends on.
_VoteCache = dict[ir.Function, dict[tuple[frozenset[int], ...], Counter[int]]]


def written_parameters(kernel: ir.Function) -> frozenset[int]:
    return frozenset().union(
        *(
            ir.array_type(statement.place.array).parameters
            for statement in ir.walk_with_callees(kernel.body)
            if isinstance(statement, ir.Store | ir.Atomic)
        )
    )


def overlap_rules(kernel: ir.Function) -> dict[int, str]:
    """The signature's word for each parameter that must not overlap certain others."""
    rules = [each for each in ir.walk_with_callees(kernel.body) if isinstance(each, ir.Apart)]
    return {
        position: "unshifted" if rule.may_be_equal else "apart"
        for rule in sorted(rules, key=lambda rule: not rule.may_be_equal)
        for position in rule.parameters
    }


def has_barrier(body: list[ir.Statement]) -> bool:
    return any(isinstance(statement, ir.Barrier) for statement in ir.walk_with_callees(body))


def inner_axis(kernel: ir.Function) -> int:
    """The axis of the grid along which most accesses step through memory one element at a time.

    A CPU runs a block's threads in nested loops, and this axis should be the innermost loop.
    """
    votes: Counter[int] = Counter({0: 0})
    votes.update(_vote(kernel, (frozenset(),) * len(kernel.parameters), {}))
    return votes.most_common(1)[0][0]


def _vote(
    function: ir.Function, argument_axes: tuple[frozenset[int], ...], cache: _VoteCache
) -> Counter[int]:
    """Counts, for each grid axis, the global accesses whose innermost index depends on it."""
    known = cache.setdefault(function, {})
    if argument_axes in known:
        return known[argument_axes]
    if len(known) == _MAX_CALL_CONTEXTS:
        return next(iter(known.values()))
    axes = dict(zip(function.parameters, argument_axes, strict=True))
    votes = known[argument_axes] = Counter()

    def axes_of(expression: ir.Expr) -> frozenset[int]:
        found: set[int] = set()
        for part in ir.subexpressions(expression):
            if isinstance(part, ir.Position) and part.name in ("grid", "threadIdx"):
                found.add(part.axis)
            elif isinstance(part, ir.Var):
                found |= axes.get(part, frozenset())
        return frozenset(found)

    for statement in ir.walk(function.body):
        match statement:
            case ir.Assign(target, value):
                axes[target] = axes_of(value)
            case ir.Call(_, callee, arguments):
                votes.update(_vote(callee, tuple(map(axes_of, arguments)), cache))
            case ir.Load(_, place) | ir.Store(place, _):
                type_ = ir.array_type(place.array)
                if type_.space == "global" and 0 < type_.rank == len(place.indices):
                    votes.update(sorted(axes_of(place.indices[0 if type_.order == "F" else -1])))
    return votes
