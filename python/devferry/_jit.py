"""Python functions as kernels and device functions.

The compiler is imported on first use: a kernel that arrives with its binaries never needs it.
"""

from __future__ import annotations

import dataclasses
import inspect
import math
import re
import sys
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from devferry import _core
from devferry._compiler.definition import Definition
from devferry._kernel import Kernel, Storable

Function = Callable[..., Any]

# The names that a kernel given as source text can use without importing them.
_default_names: dict[str, object] = {}


class Defined(Storable):
    """A kernel, device function or ufunc made from a Python function, whose name it takes."""

    def __init__(self, definition: Definition) -> None:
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
def jit(subject: str | Sequence[str] | None = None, /, *, device: Literal[True]) -> Any: ...
@overload
def jit(subject: Function, /, *, device: Literal[True]) -> DeviceFunction: ...
@overload
def jit(subject: Function, /, *, boundscheck: bool = False) -> Kernel: ...
@overload
def jit(subject: str, /, *, boundscheck: bool = False) -> KernelOrDecorator: ...
@overload
def jit(
    subject: Sequence[str] | None = None, /, *, boundscheck: bool = False
) -> Callable[[Function | str], Kernel]: ...
def jit(
    subject: Function | str | Sequence[str] | None = None,
    /,
    *,
    device: bool = False,
    boundscheck: bool = False,
) -> Any:
    """Compile a Python function, or its source text, as a kernel or a device function.

    Given one or more signatures, such as "void(float32[:, ::1], int32)", it returns a decorator
    whose kernel refuses other types. Without any, the kernel specializes for each call's types.
    `boundscheck` turns an index out of range into `IndexError`, in its device functions too.
    """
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


def is_source_text(text: str) -> bool:
    return re.search(r"\bdef\s", text) is not None


def as_signatures(given: object, example: str = "void(float32[:], int32)") -> tuple[str, ...]:
    signatures = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not signatures or not all(isinstance(signature, str) for signature in signatures):
        raise TypeError(
            f"expected a signature such as {example!r}, or a list of them, not {given!r}"
        )
    return signatures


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
    _default_names.update(math=math, np=np, numpy=np, cuda=lang, lang=lang)
