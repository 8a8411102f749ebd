"""Python functions as kernels and device functions.

The compiler is imported on first use: a kernel that arrives with its binaries never needs it.
"""

from __future__ import annotations

import cmath
import dataclasses
import inspect
import math
import operator
import re
import sys
import types
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from devferry import _core
from devferry._compiler import type_objects
from devferry._compiler.definition import Definition
from devferry._kernel import Kernel, Storable

Function = Callable[..., Any]

# The names that a kernel given as source text can use without importing them.
_default_names: dict[str, object] = {}
_type_names: dict[str, object] = {}

# Numba's options that affect only speed or debugging.
_HINTS = {
    *("inline", "forceinline", "fastmath", "opt", "lto", "cache", "debug", "lineinfo"),
    *("max_registers", "launch_bounds", "shared_memory_carveout", "nopython", "nogil"),
}


class Defined(Storable):
    """A kernel, device function or ufunc made from a Python function, whose name it takes."""

    def __init__(self, definition: Definition) -> None:
        # Numba's name for the function that was decorated. Source text and pickles have none.
        self.py_func = definition.function
        self._definition = definition
        self.__name__ = definition.name
        self.__doc__ = definition.docstring


class DeviceFunction(Defined):
    """A function that kernels and ufuncs can call."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        raise TypeError(
            f"{self.__name__!r} is a device function, which only a kernel or ufunc can call"
        )

    def __repr__(self) -> str:
        return f"<devferry device function {self.__name__}>"


class JitKernel(Defined, Kernel):
    """A kernel whose specializations are compiled from a definition."""

    def __init__(self, definition: Definition, state: _core.KernelState) -> None:
        super().__init__(definition)
        self._state = state
        self._infers_types = not definition.signatures

    def _specialize(self, signature: str) -> None:
        from devferry._compiler.translate import translate

        boundscheck = self._state.boundscheck
        self._state.add(*translate(self._definition, signature, boundscheck=boundscheck))


if TYPE_CHECKING:

    class KernelOrDecorator(Kernel):
        """What `jit` gives for a string, which may be source text or a signature."""

        def __call__(self, function: Function | str, /) -> Kernel: ...  # type: ignore[override]


@overload
def jit(subject: Function, /, *, device: Literal[True], **hints: Any) -> DeviceFunction: ...
@overload
def jit(subject: object = None, /, *, device: Literal[True], **hints: Any) -> Any: ...
@overload
def jit(subject: Function, /, *, boundscheck: bool = False, **hints: Any) -> Kernel: ...
@overload
def jit(subject: str, /, *, boundscheck: bool = False, **hints: Any) -> KernelOrDecorator: ...
@overload
def jit(
    subject: object = None, /, *, boundscheck: bool = False, **hints: Any
) -> Callable[[Function | str], Kernel]: ...
def jit(
    subject: object = None, /, *, device: bool = False, boundscheck: bool = False, **hints: Any
) -> Any:
    """Compile a Python function, or its source text, as a kernel or a device function.

    Given one or more signatures, as text such as "void(float32[:, ::1], int32)" or as Numba's
    objects, it returns a decorator whose kernel refuses other types. Without any, the kernel
    specializes for each call's types. Numba's `hints`, such as `fastmath`, change nothing.
    `boundscheck` turns an index out of range into `IndexError`, in its device functions too.
    """
    check_hints("jit", hints)
    if not isinstance(device, bool):
        raise TypeError(
            f"jit's device= is True for a device function, not {device!r}; a kernel runs where its "
            "arrays are"
        )
    if device and boundscheck:
        raise ValueError("boundscheck belongs on the kernel, and covers its device functions")
    is_function = callable(subject) or (isinstance(subject, str) and is_source_text(subject))
    signatures = () if is_function or subject is None else as_signatures(subject)

    def decorate(function: Function | str, caller: types.FrameType | None = None) -> object:
        definition = define(function, signatures, caller or sys._getframe(1))
        if device:
            return DeviceFunction(definition)
        state = _core.KernelState(definition.name, "portable", [], bool(boundscheck))
        kernel = JitKernel(definition, state)
        for signature in signatures:
            kernel._specialize(signature)
        return kernel

    if is_function:
        assert isinstance(subject, str) or callable(subject)
        return decorate(subject, sys._getframe(1))
    return decorate


def check_hints(function: str, hints: Mapping[str, object]) -> None:
    for name, value in hints.items():
        if name == "link" and value:
            raise TypeError(f"{function}() cannot link other code; write that as a devferry.Kernel")
        if name not in _HINTS and name != "link":
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")


def is_source_text(text: str) -> bool:
    return re.search(r"\bdef\s", text) is not None


def as_signatures(given: object, example: str = "void(float32[:], int32)") -> tuple[str, ...]:
    """A tuple of types is one signature, and any other tuple or list holds several."""
    is_list = isinstance(given, list | tuple) and _signature_text(given) is None
    signatures = [_signature_text(each) for each in (given if is_list else [given])]  # type: ignore[attr-defined]
    if not signatures or None in signatures:
        raise TypeError(
            f"expected a signature such as {example!r}, or a list of them, not {given!r}"
        )
    return tuple(map(str, signatures))


def _signature_text(given: object) -> str | None:
    if not isinstance(given, str):
        return type_objects.signature_text(given)
    # Numba evaluates a string among its types, which lets one spell these three.
    if re.search(r"\b(UniTuple|Tuple|Array)\(", given):
        try:
            return type_objects.signature_text(eval(given, {"__builtins__": {}, **_type_names}))
        except (NameError, SyntaxError) as error:
            raise ValueError(f"signature {given!r}: {error}") from None
    return given


def define(function: object, signatures: tuple[str, ...], caller: types.FrameType) -> Definition:
    """Names in source text are looked up in `caller`'s scope, then in the default names."""
    from devferry._compiler.frontend import capture, scopes
    from devferry._compiler.signatures import parse

    if isinstance(function, Defined):
        definition = function._definition
    elif isinstance(function, str):
        names = {**_default_names, **caller.f_globals, **_local_names(caller)}
        definition = capture.capture_text(function, names)
    elif isinstance(function, types.FunctionType):
        definition = capture.capture_function(function)
    else:
        raise TypeError(f"expected a Python function or its source text, not {function!r}")

    count = len(scopes.parameter_names(definition.tree))
    for signature in signatures:
        if (declared := len(parse(signature).parameters)) != count:
            raise TypeError(
                f"{definition.name} takes {count} arguments, but the signature {signature!r} has "
                f"{declared}"
            )
    return dataclasses.replace(definition, signatures=signatures)


def _local_names(frame: types.FrameType) -> dict[str, object]:
    snapshot, code = frame.f_locals, frame.f_code
    names = dict(snapshot)
    # Before Python 3.13 the frame keeps this snapshot of its locals, which would keep arrays alive
    # after their `del`. Emptying it is safe, since each use of `f_locals` refills it, unless other
    # code holds the snapshot too.
    is_ours = sys.version_info < (3, 13) and sys.getrefcount(snapshot) <= 3
    if is_ours and code.co_flags & inspect.CO_OPTIMIZED:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return names


def set_default_names(lang: types.ModuleType) -> None:
    """Takes `devferry.lang` as an argument, because that module imports this one."""
    _default_names.update({name: getattr(lang, name) for name in lang.__all__})
    _type_names.update({name: getattr(lang.types, name) for name in lang.types.__all__})
    _default_names.update(
        math=math, cmath=cmath, operator=operator, np=np, numpy=np, cuda=lang, lang=lang
    )
