"""Prints the IR in the portable C dialect."""

from __future__ import annotations

from dataclasses import dataclass, field

from .. import ir
from ..passes import analysis, guards, lockstep, one_barrier, signs
from ..types import Scalar, Type
from ..values import Refusal
from . import c_arrays
from .c_arrays import ArraySpelling, Parts
from .c_numbers import NumberSpelling, c_type, in_float32

_POSITIONS = {
    "grid": "DV_GRID",
    "gridsize": "DV_GRID_SIZE",
    "threadIdx": "DV_THREAD_IDX",
    "blockIdx": "DV_BLOCK_IDX",
    "blockDim": "DV_BLOCK_DIM",
    "gridDim": "DV_GRID_DIM",
}
# The limit on shared arrays is CUDA's limit for a block. The limit on local arrays fits in the
# stack of a thread on `cpu`.
_MAX_BYTES = {"shared": 48 * 1024, "local": 64 * 1024}
# On `cpu` every call is inlined. In a chain of functions that each call the next twice, the C
# compiler's work then doubles at each level. A function that would contain more inlined bodies than
# this is not inlined into its own callers.
_MAX_INLINED = 1024
# PoCL would print Clang's warnings about `a == a` and `if ((a == b))` on the terminal.
_QUIET = """#ifdef __clang__
#pragma clang diagnostic ignored "-Wtautological-compare"
#pragma clang diagnostic ignored "-Wparentheses-equality"
#endif
"""
_DYNAMIC = ("DV_IN_SHARED dv_u8* dv_dynamic", "dv_i64 dv_dynamic_bytes")
_OUT_OF_LINE = "#ifdef DV_ON_HOST\nstatic __attribute__((noinline))\n#else\nDV_FUNCTION\n#endif\n"


def emit(kernel: ir.Function, *, boundscheck: bool) -> str:
    if boundscheck:
        _stop_loops_at_a_fault(kernel)
    has_inactive_threads = lockstep.keep_in_lockstep(kernel)
    one_barrier.add_form_with_one_barrier(kernel, has_inactive_threads=has_inactive_threads)
    active = guards.find_active_range(kernel)
    return _Printer(signs.LowerBounds(kernel, active.lowest), boundscheck).program(kernel, active)


def _stop_loops_at_a_fault(kernel: ir.Function) -> None:
    """Makes each `while` loop exit once a bounds check has failed.

    An access that fails its check is skipped, which could otherwise keep the loop running forever.
    """
    for statement in list(ir.walk_with_callees(kernel.body)):
        if isinstance(statement, ir.Loop) and not statement.counted:
            statement.body.insert(0, ir.If(ir.Faulted(), [ir.Jump("break")], []))


@dataclass
class _Scope:
    """What one function declares. Its shared memory includes that of its callees."""

    function: ir.Function
    lines: list[str] = field(default_factory=list)
    variables: dict[ir.Var, None] = field(default_factory=dict)
    shared: dict[str, ir.Storage] = field(default_factory=dict)
    local: dict[str, ir.Storage] = field(default_factory=dict)
    has_dynamic_shared: bool = False
    inlined_bodies: int = 0

    @property
    def is_inline(self) -> bool:
        return self.inlined_bodies <= _MAX_INLINED


def _kept_qualifier(function: ir.Function) -> str:
    """The qualifier for variables of `function` that may be live across a barrier."""
    return "DV_KEPT " if analysis.has_barrier(function.body) else ""


class _Printer:
    def __init__(self, bounds: signs.LowerBounds, boundscheck: bool) -> None:
        self._bounds = bounds
        self._boundscheck = boundscheck
        self._numbers = NumberSpelling()
        self._arrays = ArraySpelling(boundscheck=boundscheck)
        self._functions: list[str] = []
        self._scopes: dict[ir.Function, _Scope] = {}
        self._scope = _Scope(ir.Function(""))

    def program(self, kernel: ir.Function, active: guards.ActiveRange) -> str:
        scope = self._body(kernel)
        local = {name: a for each in self._scopes.values() for name, a in each.local.items()}
        for space, arrays in (("shared", scope.shared), ("local", local)):
            nbytes = sum(map(c_arrays.storage_bytes, arrays.values()))
            if nbytes > _MAX_BYTES[space]:
                raise Refusal(f"{space} arrays take {nbytes} bytes, over {_MAX_BYTES[space]}")

        parameters = []
        setup = []
        for var in kernel.parameters:
            if isinstance(var.type, Scalar):
                parameters.append(f"{c_type(var.type)} {var.name}")
                continue
            name, axes = f"{var.name}_in", range(var.type.rank)
            unit = c_type(c_arrays.unit(var.type))
            parameters.append(f"DV_ARRAY({unit}, {var.type.rank}, {name})")
            parts = Parts(
                f"DV_DATA({name})",
                [f"DV_SHAPE({name}, {axis})" for axis in axes],
                [f"DV_STRIDE({name}, {axis})" for axis in axes],
            )
            setup.append(
                f"{self._type(var.type)} {var.name} = {self._arrays.view(var.type, parts)};"
            )
        if scope.has_dynamic_shared:
            parameters.append("DV_DYNAMIC_SHARED_PARAMETER")
            setup += map(
                "{} = {};".format, _DYNAMIC, ("DV_DYNAMIC_SHARED", "DV_DYNAMIC_SHARED_BYTES")
            )
        if self._boundscheck:
            parameters.append("DV_FAULT_PARAMETER")
        shared = [f"DV_SHARED {c_arrays.declaration(array)};" for array in scope.shared.values()]
        text = self._function(f"DV_KERNEL void {kernel.name}", parameters, shared + setup, kernel)
        if active != guards.ActiveRange():
            text += self._range_function(active, parameters, setup)
        pieces = [
            *self._arrays.declarations.values(),
            *self._numbers.helpers.values(),
            *self._functions,
        ]
        inner_axis = f"#define DV_INNER_AXIS {analysis.inner_axis(kernel)}\n"
        return "\n".join([_QUIET, inner_axis, *pieces, text])

    def _range_function(
        self, active: guards.ActiveRange, parameters: list[str], setup: list[str]
    ) -> str:
        lines = list(setup)
        for name, bounds in (("dv_begin", active.begin), ("dv_end", active.end)):
            lines += [f"{name}[{i}] = {self._expression(each)};" for i, each in enumerate(bounds)]
        head = ", ".join(["dv_i64* dv_begin", "dv_i64* dv_end", *parameters])
        body = "".join(f"  {line}\n" for line in lines)
        return (
            f"\n#ifdef DV_ON_HOST\nDV_FUNCTION void dv_active_range({head}) {{\n{body}}}\n#endif\n"
        )

    def _body(self, function: ir.Function) -> _Scope:
        outer, self._scope = self._scope, _Scope(function)
        self._block(function.body, 1)
        scope = self._scopes[function] = self._scope
        self._scope = outer
        return scope

    def _function(
        self, head: str, parameters: list[str], setup: list[str], function: ir.Function
    ) -> str:
        scope, kept = self._scopes[function], _kept_qualifier(function)
        lines = [
            *setup,
            *(f"{kept}{c_arrays.declaration(array)};" for array in scope.local.values()),
        ]
        for var in scope.variables:
            if var not in function.parameters:
                is_plain = isinstance(var.type, Scalar) and var.type.kind != "c"
                declared = f"{'volatile ' * var.volatile}{self._type(var.type)} {var.name}"
                lines.append(f"{kept}{declared} = {'0' if is_plain else '{0}'};")
        body = "\n".join([*(f"  {line}" for line in lines), *scope.lines])
        return f"{head}({', '.join(parameters)}) {{\n{body}\n}}\n"

    def _device_function(self, function: ir.Function) -> _Scope:
        if function not in self._scopes:
            scope, kept = self._body(function), _kept_qualifier(function)
            # OpenCL allows a shared array to be declared only in the kernel.
            parameters = [
                "dv_thread dv_self",
                *(["DV_FAULT_PARAMETER"] if self._boundscheck else []),
                *(f"{c_arrays.pointer(a.type)} {name}" for name, a in scope.shared.items()),
                *(_DYNAMIC if scope.has_dynamic_shared else ()),
                *(f"{kept}{self._type(var.type)} {var.name}" for var in function.parameters),
                *(f"{self._type(var.type)}* {var.name}_out" for var in function.results),
            ]
            head = f"{'DV_FUNCTION ' if scope.is_inline else _OUT_OF_LINE}void {function.name}"
            self._functions.append(self._function(head, parameters, [], function))
        return self._scopes[function]

    def _type(self, type_: Type) -> str:
        return c_type(type_) if isinstance(type_, Scalar) else self._arrays.struct(type_)

    def _parts(self, array: ir.Expr) -> Parts:
        match array:
            case ir.Storage(type_):
                if type_.space != "constant":
                    declared = self._scope.shared if type_.space == "shared" else self._scope.local
                    declared[c_arrays.storage_name(array)] = array
                return self._arrays.parts_of_storage(array)
            case ir.DynamicShared():
                self._scope.has_dynamic_shared = True
                return Parts("dv_dynamic", ["dv_dynamic_bytes"], ["1"])
            case ir.View(type_, base, offset, shape, strides):
                whole = self._parts(base)
                data = f"({c_arrays.pointer(type_)})({whole.data} + {self._expression(offset)})"
                extents, steps = ([*map(self._expression, each)] for each in (shape, strides))
                return Parts(f"({data})", extents, steps, whole.exists)
        return self._arrays.parts_of_view(ir.array_type(array), self._expression(array))

    def _expression(self, node: ir.Expr) -> str:
        match node:
            case ir.Const(type_, value):
                return self._numbers.constant(type_, value)
            case ir.Var(_, name):
                self._scope.variables[node] = None
                return name
            case ir.Operation(result, name, operands):
                if widened := in_float32(node):
                    return self._expression(widened)
                works_in = result if name == "complex" else ir.scalar_type(operands[0])
                return self._numbers.operation(name, works_in, [*map(self._expression, operands)])
            case ir.Cast(Scalar() as target, operand):
                source = ir.scalar_type(operand)
                return self._numbers.cast(target, source, self._expression(operand))
            case ir.Cast(_, operand):
                return self._expression(operand)
            case ir.Select():
                parts = map(self._expression, (node.condition, node.if_true, node.if_false))
                return "({} ? {} : {})".format(*parts)
            case ir.Extent(_, array, axis):
                return self._parts(array).shape[axis]
            case ir.Stride(_, array, axis):
                return self._parts(array).strides[axis]
            case ir.Position(_, name, axis):
                return f"{_POSITIONS[name]}({axis})"
            case ir.Faulted():
                return "dv_has_fault(dv_fault)"
        return self._arrays.view(ir.array_type(node), self._parts(node))

    def _address(self, place: ir.Place) -> tuple[str, str, str]:
        """Returns C for the data pointer, the offset, and a bounds check to precede the access."""
        parts = self._parts(place.array)
        terms, checks = [], [parts.exists] * (parts.exists != "1")
        for axis, position in zip(place.indexed_axes, place.indices, strict=True):
            text, extent, stride = (
                self._expression(position),
                parts.shape[axis],
                parts.strides[axis],
            )
            checks.append(f"dv_in_bounds(dv_fault, {text}, {extent}, {axis}, {place.line})")
            if self._boundscheck or self._bounds.of(self._scope.function, position) < 0:
                text = f"DV_WRAP({text}, {extent})"
            terms.append(text if stride == "1" else f"{text} * {stride}")
        guard = f"if ({' && '.join(checks)}) " if self._boundscheck and checks else ""
        return parts.data, " + ".join(terms) or "0", guard

    def _load(self, target: ir.Var, place: ir.Place) -> list[str]:
        name, whole = self._expression(target), ir.array_type(place.array)
        data, offset, guard = self._address(place)
        if isinstance(target.type, Scalar):
            element = self._arrays.load(whole, data, offset)
            # Memory may hold any nonzero byte for true.
            return [f"{guard}{name} = {element}{' != 0' if target.type.kind == 'b' else ''};"]
        parts = self._parts(place.array)
        rest = [axis for axis in range(whole.rank) if axis not in place.indexed_axes]
        shape, strides = ([each[axis] for axis in rest] for each in (parts.shape, parts.strides))
        row = self._arrays.view(target.type, Parts(f"{data} + ({offset})", shape, strides))
        otherwise = [f"else {name} = {self._arrays.missing_view(target.type)};"] if guard else []
        return [f"{guard}{name} = {row};", *otherwise]

    def _call(self, node: ir.Call) -> str:
        callee = self._device_function(node.function)
        self._scope.shared |= callee.shared
        self._scope.has_dynamic_shared |= callee.has_dynamic_shared
        if callee.is_inline:
            self._scope.inlined_bodies += 1 + callee.inlined_bodies
        arguments = [
            "dv_self",
            *(["dv_fault"] if self._boundscheck else []),
            *map(c_arrays.storage_data, callee.shared.values()),
            *(["dv_dynamic", "dv_dynamic_bytes"] if callee.has_dynamic_shared else []),
            *map(self._expression, node.arguments),
            *(f"&{self._expression(target)}" for target in node.targets),
        ]
        return f"{node.function.name}({', '.join(arguments)});"

    def _block(self, body: list[ir.Statement], depth: int) -> None:
        def write(*lines: str) -> None:
            self._scope.lines.extend("  " * depth + line for line in lines)

        for node in body:
            match node:
                case ir.Assign(target, value):
                    write(f"{self._expression(target)} = {self._expression(value)};")
                case ir.Load(target, place):
                    write(*self._load(target, place))
                case ir.Store(place, value):
                    data, offset, guard = self._address(place)
                    type_, stored = ir.array_type(place.array), self._expression(value)
                    write(f"{guard}{self._arrays.store(type_, data, offset, stored)};")
                case ir.Atomic(target, name, place, operands):
                    data, offset, guard = self._address(place)
                    type_ = ir.array_type(place.array)
                    address = self._arrays.address(type_, data, offset)
                    arguments = ", ".join([address, *map(self._expression, operands)])
                    function = f"dv_atomic_{name}_{type_.element.code}_{type_.space}"
                    write(f"{guard}{self._expression(target)} = {function}({arguments});")
                case ir.Call():
                    write(self._call(node))
                case ir.If(ir.Defined(macro), if_true, if_false):
                    for directive, side in ((f"#ifdef {macro}", if_true), ("#else", if_false)):
                        write(directive)
                        self._block(side, depth)
                    write("#endif")
                case ir.If(condition, if_true, if_false):
                    write(f"if ({self._expression(condition)}) {{")
                    self._block(if_true, depth + 1)
                    if not all(isinstance(each, ir.Block) for each in ir.walk(if_false)):
                        write("} else {")
                        self._block(if_false, depth + 1)
                    write("}")
                case ir.Loop(inner):
                    write("for (;;) {")
                    self._block(inner, depth + 1)
                    write("}")
                case ir.Block(inner):
                    self._block(inner, depth)
                case ir.Jump(keyword):
                    if keyword == "return":
                        for result in self._scope.function.results:
                            write(f"*{result.name}_out = {self._expression(result)};")
                    write(f"{keyword};")
                case ir.Label(name):
                    write(f"{name}:;")
                case ir.Goto(label):
                    write(f"goto {label.name};")
                case ir.Barrier():
                    write("DV_BARRIER();")
                case ir.Fence(scope):
                    write(f"DV_FENCE({scope});")
                case ir.Fault(extent, axis, line) if self._boundscheck:
                    text = self._expression(extent)
                    write(f"dv_in_bounds(dv_fault, {text}, {text}, {axis}, {line});")
