"""The xoroshiro128+ generator, as device functions, and the seeding of its states."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from devferry import _core
from devferry._compiler.symbols import Intrinsic
from devferry._compiler.type_objects import from_dtype
from devferry._jit import jit
from devferry.lang._host import device_array

xoroshiro128p_dtype = np.dtype([("s0", np.uint64), ("s1", np.uint64)], align=True)
xoroshiro128p_type = from_dtype(xoroshiro128p_dtype)

# Blackman and Vigna's polynomial for 2**64 steps of the 2016 generator, lowest coefficient first.
_JUMP = (np.uint64(0xBEAC0467EBA5FACB), np.uint64(0xD86B048B86AA9922))
_device_function: Callable[[Callable[..., Any]], Any] = jit(device=True)
_grid: Any = Intrinsic("grid", "")


@_device_function
def init_xoroshiro128p_state(states: Any, index: Any, seed: Any) -> None:
    """Set `states[index]` from one output of SplitMix64."""
    mixed: Any = np.uint64(seed) + 0x9E3779B97F4A7C15
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB
    states[index].s0 = states[index].s1 = mixed ^ mixed >> 31


@_device_function
def xoroshiro128p_next(states: Any, index: Any) -> Any:
    """Return a random `uint64`, and advance `states[index]` by one step."""
    state = states[index]
    low, high = state.s0, state.s1
    both = low ^ high
    state.s0 = (low << 55 | low >> 9) ^ both ^ both << 14
    state.s1 = both << 36 | both >> 28
    return low + high


@_device_function
def xoroshiro128p_jump(states: Any, index: Any) -> None:
    """Advance `states[index]` by 2**64 steps."""
    state = states[index]
    low = high = np.uint64(0)
    for word in _JUMP:
        for bit in range(64):
            if word >> bit & 1:
                low, high = low ^ state.s0, high ^ state.s1
            xoroshiro128p_next(states, index)
    state.s0, state.s1 = low, high


@_device_function
def uint64_to_unit_float64(x: Any) -> Any:
    """Map the top 53 bits of `x` to [0, 1)."""
    return (np.uint64(x) >> 11) * 2.0**-53


@_device_function
def uint64_to_unit_float32(x: Any) -> Any:
    """`uint64_to_unit_float64`, rounded. As in Numba, one value in 2**25 is rounded up to 1."""
    return np.float32(uint64_to_unit_float64(x))


@_device_function
def xoroshiro128p_uniform_float64(states: Any, index: Any) -> Any:
    """Return a `float64` in [0, 1), and advance `states[index]` by one step."""
    return uint64_to_unit_float64(xoroshiro128p_next(states, index))


@_device_function
def xoroshiro128p_uniform_float32(states: Any, index: Any) -> Any:
    """Return a `float32` in [0, 1], and advance `states[index]` by one step."""
    return uint64_to_unit_float32(xoroshiro128p_next(states, index))


@_device_function
def _box_muller(radial: Any, angular: Any) -> Any:
    return math.sqrt(-2 * math.log(radial)) * math.cos(2 * math.pi * angular)


@_device_function
def xoroshiro128p_normal_float64(states: Any, index: Any) -> Any:
    """Return a standard normal `float64`, and advance `states[index]` by two steps.

    Numba makes it from two `float32` numbers, and so does this, to give the same stream.
    """
    radial = np.float64(xoroshiro128p_uniform_float32(states, index))
    return _box_muller(radial, np.float64(xoroshiro128p_uniform_float32(states, index)))


@_device_function
def xoroshiro128p_normal_float32(states: Any, index: Any) -> Any:
    """Return a standard normal `float32`, and advance `states[index]` by two steps."""
    radial = xoroshiro128p_uniform_float32(states, index)
    return _box_muller(radial, xoroshiro128p_uniform_float32(states, index))


# A jump is a linear map of the state's 128 bits. It is held as a table of what it makes of each bit
# alone. Applying a table to itself doubles its distance, so `n` states take `log n` launches.


@jit
def _start(table: Any, states: Any, seed: Any) -> None:
    bit = _grid(1)
    if bit < 128:
        table[bit].s0, table[bit].s1 = np.uint64(1) << bit, np.uint64(1) << bit - 64
        xoroshiro128p_jump(table, bit)
    if bit == 0:
        init_xoroshiro128p_state(states, 0, seed)


@jit
def _apply(table: Any, states: Any, out: Any) -> None:
    i = _grid(1)
    if i < out.size:
        low = high = np.uint64(0)
        for half, word in enumerate((states[i].s0, states[i].s1)):
            for bit in range(64):
                mask, image = -(word >> bit & 1), table[64 * half + bit]
                low, high = low ^ image.s0 & mask, high ^ image.s1 & mask
        out[i].s0, out[i].s1 = low, high


def _doublings(table: _core.Array) -> Iterator[_core.Array]:
    while True:
        yield table
        table, half = _core.empty_like(table), table
        _apply.forall(128)(half, half, table)


def init_xoroshiro128p_states(
    states: Any, seed: int, subsequence_start: int = 0, stream: object = 0
) -> None:
    """Seed `states`. State `i` starts `(subsequence_start + i) * 2**64` steps into one sequence.

    The states are ready when it returns, so `stream` changes nothing.
    """
    array = _core.view(states)
    if array.ndim != 1 or array.dtype != xoroshiro128p_dtype:
        raise TypeError(
            f"states are an array of xoroshiro128p_dtype with one axis, not of {array.dtype} with "
            f"the shape {array.shape}"
        )
    seed, start = (operator.index(each) % 2**64 for each in (seed, subsequence_start))
    if array.size == 0:
        return
    jump = _core.empty_like(array, shape=128)
    _start.forall(128)(jump, array, np.uint64(seed))
    for bit, table in zip(range(start.bit_length()), _doublings(jump), strict=False):
        if start >> bit & 1:
            _apply.forall(1)(table, array, array[:1])
    for bit, table in zip(range((array.size - 1).bit_length()), _doublings(jump), strict=False):
        later = array[1 << bit : 2 << bit]
        _apply.forall(later.size)(table, array, later)


def create_xoroshiro128p_states(
    n: int, seed: int, subsequence_start: int = 0, stream: object = 0
) -> _core.Array:
    """A new array of `n` states, on the device of `stream` or else the default one."""
    states = device_array(n, xoroshiro128p_dtype, stream=stream)
    init_xoroshiro128p_states(states, seed, subsequence_start)
    return states
