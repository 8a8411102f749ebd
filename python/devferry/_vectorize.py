"""Elementwise functions."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from devferry import _core
from devferry._compiler.definition import Definition, Symbol
from devferry._compiler.signatures import Tree, parse
from devferry._compiler.types import (
    KIND_ORDER,
    ArrayType,
    Element,
    Record,
    Scalar,
    element_type,
    kind_of,
)
from devferry._core import Array, Device, view
from devferry._jit import Defined, Function, as_signatures, check_hints, define
from devferry._kernel import CacheInfo, queue_or_stream

AnyArray = Array | NDArray[Any]
# A Python number is weakly typed, as in NumPy: it adopts the type that the arrays require.
Operand = AnyArray | np.generic | int | float | complex
# A number is passed to the kernel by value. An array, even a 0-d one, is read in queue order.
Input = AnyArray | np.generic

_KERNEL_NAMES: dict[str, object] = {
    "grid": Symbol("lang.grid"),
    "gridsize": Symbol("lang.gridsize"),
    "divmod": Symbol("builtins.divmod"),
}
_TYPED = (Array, np.ndarray, np.generic)
_BLOCK_SIZE = 256
_MAX_GRID_ROWS = 65535
# Below this many elements, a transposed input costs less than the call that would reorder it.
_MIN_REORDERED = 1 << 17
# How much of a transposed input is reordered at a time. On `cpu` it should stay in the cache. On
# other devices each slab costs a wait for the driver, so the size only bounds the scratch memory.
_CPU_SLAB_BYTES = 3 << 20
_DEVICE_SLAB_BYTES = 256 << 20
_LINE_BYTES = 64


def _element_of(declared: Tree | str) -> Element | None:
    if isinstance(declared, ArrayType) and isinstance(declared.element, Record):
        return None if declared.rank else declared.element
    return declared if isinstance(declared, Scalar) else None


def _can_cast(source: np.dtype[Any], target: np.dtype[Any], casting: Any) -> bool:
    """NumPy's rule, except that a record matches only its own type, byte order aside."""
    if source.names or target.names:
        return element_type(source) == element_type(target)
    if casting == "same_kind" and kind_of(source) == kind_of(target):
        return True  # ml_dtypes does not count its types among the floats.
    return np.can_cast(source, target, casting)


class _Loop:
    """A ufunc loop: one signature, with a specialization for each rank and layout seen so far."""

    def __init__(self, function: Definition, signature: str, state: _core.KernelState) -> None:
        parsed = parse(signature)
        types = [*filter(None, map(_element_of, (parsed.result, *parsed.parameters)))]
        if len(types) != 1 + len(parsed.parameters) or not parsed.parameters:
            raise TypeError(
                f"a signature for vectorize maps numbers to a number, as in 'float64(float64)', "
                f"which {signature!r} does not; records may stand for numbers"
            )
        self.types = types
        self.result, *self.inputs = (each.dtype for each in types)
        self.state = state
        self._function = dataclasses.replace(function, signatures=(signature,))

    def specialize(self, signature: str) -> None:
        """Adds a specialization for `signature`, whose first parameter is the result array."""
        from devferry._compiler.translate import translate

        result, *inputs = parse(signature).parameters
        assert isinstance(result, ArrayType)
        source = _kernel_source(result.rank, [isinstance(each, ArrayType) for each in inputs])
        constants = {**_KERNEL_NAMES, "function": self._function}
        kernel = Definition("vectorize", source, "<vectorize>", 1, constants)
        self.state.add(*translate(kernel, signature.replace("(", "(out ", 1), boundscheck=False))

    def run(self, out: AnyArray, inputs: list[Input], device: Device | None, queue: Any) -> None:
        shape, views = _merge_axes(out, inputs)
        if len(shape) > 1 and out.size >= _MIN_REORDERED:
            for slab, parts in _reordered_slabs(views[0], views[1:], queue):
                self._launch(*_merge_axes(slab, parts), device, queue)
        else:
            self._launch(shape, views, device, queue)

    def _launch(
        self, shape: list[int], arguments: list[Any], device: Device | None, queue: Any
    ) -> None:
        config = _configure(shape, queue).on(device)
        if (missing := self.state.launch_exact(config, tuple(arguments))) is not None:
            self.specialize(missing)
            self.state.launch(config, tuple(arguments))


class Ufunc(Defined):
    """An elementwise function, with NumPy's broadcasting and choice of loop."""

    def __init__(
        self, definition: Definition, target: str | None, states: Sequence[_core.KernelState]
    ) -> None:
        super().__init__(definition)
        self._target = target
        pairs = zip(definition.signatures, states, strict=True)
        self._loops = [_Loop(definition, signature, state) for signature, state in pairs]

    def cache_info(self) -> CacheInfo:
        """Count the programs that this process has `compiled`, and has `loaded` from a binary."""
        compiled, loaded = zip(*(loop.state.cache_info() for loop in self._loops), strict=True)
        return CacheInfo(sum(compiled), sum(loaded))

    def __repr__(self) -> str:
        return f"<devferry ufunc {self.__name__}>"

    def __call__(self, *inputs: Any, out: Any = None, **placement: Any) -> Any:
        """Apply the function to each element.

        If the inputs are NumPy arrays or numbers, the result is NumPy's too. Otherwise it is an
        `Array`, placed like the first input that is an `Array`, unless the placement keywords
        override that.
        """
        stream = placement.pop("stream", None)
        if unknown := placement.keys() - {"device", "queue", "allocator", "kind"}:
            raise TypeError(
                f"{self.__name__} takes out= and the placement keywords, but not {min(unknown)}="
            )
        count = len(self._loops[0].inputs)
        if len(inputs) == count + 1 and out is None:
            inputs, out = inputs[:-1], inputs[-1]
        if len(inputs) != count:
            raise TypeError(f"{self.__name__} takes {count} inputs, not {len(inputs)}")
        if isinstance(out, tuple) and len(out) == 1:
            (out,) = out
        if _is_masked((*inputs, out)):
            raise TypeError(
                f"{self.__name__} cannot take a masked array, whose mask it would ignore; pass "
                "its `.filled(value)` or `.data`"
            )
        operands = [_as_operand(each) for each in inputs]
        loop = self._choose_loop(operands)
        arrays = [_as_input(*pair) for pair in zip(operands, loop.inputs, strict=True)]
        shape = _broadcast_shape([array.shape for array in arrays])
        resident = [array for array in arrays if isinstance(array, Array)]
        if stream is not None:
            has_host = any(isinstance(each, np.ndarray) for each in (*arrays, out))
            placement = _with_stream(placement, stream, waits=has_host or not resident)
        device = _core.named_device(**placement)

        result: AnyArray
        if out is not None:
            result = self._check_out(out, shape, loop.result)
        elif resident:
            result = _core.empty_beside(resident[0], shape, loop.result, **placement)
        else:
            result = np.empty(shape, loop.result)
        queue = placement.get("queue")
        if isinstance(result, Array) and out is None and result.device != resident[0].device:
            arrays = [_moved(array, result.device, queue) for array in arrays]
        if device is None and self._target is not None and not resident:
            device = None if isinstance(result, Array) else Device(self._target)

        if out is not None and _core.may_overlap_itself(result):
            # Elements of `out` overlap, so threads would race to write them. Compute into a
            # separate array and then copy, which writes the elements in NumPy's order.
            separate = _empty_like(result)
            loop.run(separate, arrays, device, queue)
            _core.copy(result, separate, queue=queue)
        elif result.size:
            loop.run(result, [_apart_from(result, array, queue) for array in arrays], device, queue)
        if out is not None:
            return out
        return result[()] if isinstance(result, np.ndarray) and queue is None else result

    def _choose_loop(self, operands: list[Operand]) -> _Loop:
        """The loop that matches exactly, else the first that every input can safely be cast to."""
        strong = [
            each.dtype for each in operands if isinstance(each, _TYPED) and not each.dtype.names
        ]
        highest = max((KIND_ORDER.get(dtype.kind, 2) for dtype in strong), default=-1)

        def fits(operand: Operand, dtype: np.dtype[Any], casting: Any) -> bool:
            if isinstance(operand, _TYPED):
                return _can_cast(operand.dtype, dtype, casting)
            if dtype.names:
                return False
            level = KIND_ORDER[np.dtype(type(operand)).kind]
            if level <= highest:
                return level <= KIND_ORDER[kind_of(dtype)]
            return np.can_cast(np.result_type(*strong, type(operand)(0)), dtype, casting)

        for casting in ("equiv", "safe"):
            for loop in self._loops:
                if all(fits(*pair, casting) for pair in zip(operands, loop.inputs, strict=True)):
                    return loop
        given = ", ".join(str(getattr(each, "dtype", type(each).__name__)) for each in operands)
        raise TypeError(
            f"{self.__name__} has no loop that ({given}) can safely be cast to; it has "
            f"{', '.join(self._definition.signatures)}"
        )

    def _check_out(self, out: object, shape: tuple[int, ...], dtype: np.dtype[Any]) -> AnyArray:
        target = out if isinstance(out, np.ndarray) else view(out)
        if _broadcast_shape([shape, target.shape]) != target.shape:
            raise ValueError(f"out has the shape {target.shape}, but the inputs need {shape}")
        if not _can_cast(dtype, target.dtype, "same_kind"):
            raise TypeError(
                f"{self.__name__} gives {dtype}, which does not fit out's {target.dtype}"
            )
        return target


def vectorize(
    signatures: object, *, target: str | Device | None = None, **hints: Any
) -> Callable[[Function | str], Ufunc]:
    """Return a decorator that turns a scalar function, or its source text, into a ufunc.

    Each of `signatures` has a form such as "float64(float64)", as text or as Numba's objects.
    `target` is the device that runs the function when the inputs are NumPy arrays. Numba's `hints`,
    such as `fastmath`, change nothing.
    """
    check_hints("vectorize", hints)
    declared = as_signatures(signatures, "float64(float64)")
    if not isinstance(target, str | Device | None):
        raise TypeError(f"target is a device or its spec, not {target!r}")
    # "parallel" is Numba's name for the target that uses all the host's cores.
    spec = None if target is None else "cpu" if target == "parallel" else str(target)

    def decorate(function: Function | str) -> Ufunc:
        definition = define(function, declared, sys._getframe(1))
        states = [_core.KernelState(definition.name, "portable", [], False) for _ in declared]
        ufunc = Ufunc(definition, spec, states)
        for loop in ufunc._loops:
            arrays = ", ".join(f"{type_}[::1]" for type_ in loop.types)
            loop.specialize(f"void({arrays})")
        return ufunc

    return decorate


def _with_stream(placement: dict[str, Any], stream: object, *, waits: bool) -> dict[str, Any]:
    """Numba's callers use their NumPy arrays at once. So a stream then only names the device."""
    chosen: dict[str, Any] = placement | {"queue": queue_or_stream(placement.get("queue"), stream)}
    if waits and chosen["queue"] is stream:
        chosen |= {"device": _core.named_device(**chosen), "queue": None}
    return chosen


def _is_masked(given: object) -> bool:
    if isinstance(given, list | tuple):
        return any(_is_masked(item) for item in given if not isinstance(item, int | float))
    return _core.is_masked(given)


def _as_operand(given: object) -> Operand:
    if isinstance(given, np.void):
        return np.asarray(given)
    if isinstance(given, np.ndarray | list | tuple | range):
        return np.asarray(given if isinstance(given, np.ndarray) else _core.ready_for_numpy(given))
    if isinstance(given, bool):
        return np.bool_(given)
    if isinstance(given, np.generic | int | float | complex):
        return given
    return _core.view_values(given)


def _as_input(operand: Operand, dtype: np.dtype[Any]) -> Input:
    """Converts a scalar, or a NumPy array of a dtype that kernels lack, to `dtype`.

    Other arrays are returned unchanged, because the kernel casts their elements as it reads them.
    """
    if not isinstance(operand, Array | np.ndarray):
        return np.asarray(operand, dtype)[()]
    if isinstance(operand, Array) or element_type(operand.dtype):
        return operand
    # NumPy does not wait for queued work, so convert a snapshot, which is ordered after that work.
    return _snapshot(operand, None).astype(dtype)


def _broadcast_shape(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    extents = [set(column) - {1} for column in columns]
    if any(len(choices) > 1 for choices in extents):
        raise ValueError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast together")
    return tuple(max(choices, default=1) for choices in extents)


def _empty_like(array: AnyArray) -> AnyArray:
    if isinstance(array, Array):
        return _core.empty_beside(array, array.shape, array.dtype)
    return np.empty(array.shape, array.dtype)


def _moved(array: Input, device: Device, queue: Any) -> Input:
    return array.copy(device=device, queue=queue) if isinstance(array, Array) else array


def _apart_from(out: AnyArray, array: Input, queue: Any) -> Input:
    """Copies `array` if writes to `out` could overwrite elements that threads have yet to read."""
    if isinstance(array, np.generic) or not _core.overlaps_partly(out, array):
        return array
    return array.copy(queue=queue) if isinstance(array, Array) else _snapshot(array, queue)


def _snapshot(array: NDArray[Any], queue: Any) -> NDArray[Any]:
    snapshot = np.empty_like(array)
    _core.copy(snapshot, array, queue=queue)
    return snapshot


def _merge_axes(out: AnyArray, inputs: list[Input]) -> tuple[list[int], list[Any]]:
    """Broadcasts the arrays to one shape with as few axes as possible, in `out`'s memory order."""
    operands: list[Input] = [out, *inputs]
    strides = [
        (0,) * (out.ndim - each.ndim)
        + tuple(0 if n == 1 else step for n, step in zip(each.shape, each.strides, strict=True))
        for each in operands
    ]
    shape: list[int] = []
    steps: list[list[int]] = []
    for axis in sorted(range(out.ndim), key=lambda axis: -abs(strides[0][axis])):
        extent, step = out.shape[axis], [each[axis] for each in strides]
        if extent == 1:
            continue
        if steps and steps[-1] == [extent * each for each in step]:
            shape[-1], steps[-1] = shape[-1] * extent, step
        else:
            shape.append(extent)
            steps.append(step)
    if not shape:
        shape, steps = [1], [[0] * len(operands)]

    views: list[Any] = []
    for each, own in zip(operands, zip(*steps, strict=True), strict=True):
        if isinstance(each, Array):
            views.append(
                Array(shape, each.dtype, buffer=each.buffer, offset=each.offset, strides=own)
            )
        else:
            views.append(each if isinstance(each, np.generic) else as_strided(each, shape, own))
    return shape, views


def _without_repeats(array: AnyArray) -> AnyArray:
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]


def _is_worth_reordering(array: AnyArray) -> bool:
    """Whether a copy to C order, which works in tiles, would beat reading `array` as it lies."""
    steps = [abs(stride) for stride in array.strides if stride]
    if steps == sorted(steps, reverse=True) or _without_repeats(array).size < _MIN_REORDERED:
        return False
    if isinstance(array, Array) and _core.is_gpu(array.device):
        return True
    # A CPU's cache holds the lines that a column of a matrix crosses, unless they compete for the
    # same few places in it.
    return array.ndim > 2 or steps[-1] % 1024 == 0


def _along(axis: int, first: int, count: int) -> tuple[slice, ...]:
    return (slice(None),) * axis + (slice(first, first + count),)


def _choose_slabs(arrays: list[AnyArray], slab_bytes: int) -> tuple[int, int]:
    """Returns the outermost axis that gives slabs of about that size, and their length."""
    cuts = []
    for axis in range(arrays[0].ndim):
        row_bytes = sum(_without_repeats(array[_along(axis, 0, 1)]).nbytes for array in arrays)
        # A slab has enough rows to use the whole of each cache line that it reads.
        step = min(abs(array.strides[axis]) or _LINE_BYTES for array in arrays)
        rows = min(max(slab_bytes // row_bytes, -(-_LINE_BYTES // step)), arrays[0].shape[axis])
        cuts.append((max(rows * row_bytes, slab_bytes), axis, rows))
    return min(cuts)[1:]


def _reordered_slabs(
    out: AnyArray, inputs: list[Input], queue: Any
) -> Iterator[tuple[AnyArray, list[Input]]]:
    """Cuts merged operands into slabs, and copies transposed inputs into `out`'s order.

    Each slab reuses the scratch arrays of the one before it. Without room for those, the inputs are
    read as they lie.
    """
    transposed = {
        position: array
        for position, array in enumerate(inputs)
        if not isinstance(array, np.generic) and _is_worth_reordering(array)
    }
    scratch: dict[int, AnyArray] = {}
    if transposed:
        is_on_cpu = isinstance(out, np.ndarray) or out.device.backend == "cpu"
        slab_bytes = _CPU_SLAB_BYTES if is_on_cpu else _DEVICE_SLAB_BYTES
        axis, rows = _choose_slabs(list(transposed.values()), slab_bytes)
        with contextlib.suppress(MemoryError):
            scratch = {
                position: _empty_like(_without_repeats(array[_along(axis, 0, rows)]))
                for position, array in transposed.items()
            }
    if not scratch:
        yield out, inputs
        return
    for first in range(0, out.shape[axis], rows):
        slab = _along(axis, first, rows)
        parts: list[Input] = [
            each if isinstance(each, np.generic) else each[slab] for each in inputs
        ]
        for position, array in transposed.items():
            source = _without_repeats(array[slab])
            parts[position] = scratch[position][_along(axis, 0, source.shape[axis])]
            _core.copy(parts[position], source, queue=queue)
        yield out[slab], parts


def _configure(shape: list[int], queue: object) -> _core.LaunchConfig:
    """Maps the grid's first axis to the arrays' last axis, and its other two to all the rest."""
    if len(shape) == 1:
        return _core.LaunchConfig.of_threads(shape[0], queue)
    # Use only a few block shapes, because some drivers recompile the kernel for each one.
    width = _BLOCK_SIZE if shape[-1] >= 128 else 32 if shape[-1] > 4 else 4
    height = _BLOCK_SIZE // width
    rows = -(-math.prod(shape[:-1]) // height)
    planes = -(-rows // _MAX_GRID_ROWS)
    grid = (-(-shape[-1] // width), -(-rows // planes), planes)
    return _core.LaunchConfig(grid, (width, height), queue)


def _kernel_source(rank: int, is_array: list[bool]) -> str:
    names = [f"x{position}" for position in range(len(is_array))]
    index = ", ".join(f"i{axis}" for axis in range(rank))
    operands = [f"{x}[{index}]" if array else x for x, array in zip(names, is_array, strict=True)]
    lines = [f"def apply(out, {', '.join(names)}):"]
    if rank == 1:
        lines += ["i0 = grid(1)", "if i0 < out.shape[0]:"]
    else:
        lines += [f"i{rank - 1}, row, plane = grid(3)", "i0 = row + plane * gridsize(3)[1]"]
        lines += [f"i0, i{axis} = divmod(i0, out.shape[{axis}])" for axis in range(rank - 2, 0, -1)]
        lines += [f"if i0 < out.shape[0] and i{rank - 1} < out.shape[-1]:"]
    return "\n    ".join([*lines, f"    out[{index}] = function({', '.join(operands)})\n"])
