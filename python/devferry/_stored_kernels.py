"""Kernels, device functions, configured launches and ufuncs as bytes, and back.

The form is permanent. It holds no bytecode, and reading it only parses. Numbers are little-endian.

    "DVPYKERN", version (4 bytes), the header's length (8), its CRC-32 (4), the header, the states

The header is a JSON object:

    "kind"       "kernel", "jit", "device function" or "ufunc"
    "functions"  unless it is a "kernel": the definition and those that it calls, callees first
    "target"     for "ufunc": a device spec or null
    "launch"     for a configured kernel: {"grid": [...], "block": [...]} or {"threads": n},
                 and "shared_bytes" if that is not 0
    "states"     the length of each state

A state is what the C++ `Kernel::serialize` gives. A ufunc has one for each signature.
"""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Callable
from typing import Any

from devferry import _core, _pickling
from devferry._compiler import definition
from devferry._errors import FormatError
from devferry._jit import Defined, DeviceFunction, JitKernel
from devferry._kernel import ConfiguredKernel, Kernel, Storable
from devferry._vectorize import Ufunc

MAGIC = b"DVPYKERN"
_VERSION = 1
_PREFIX = struct.Struct("<8sIQI")


def take_apart(subject: Storable) -> tuple[dict[str, Any], list[_core.KernelState]]:
    """Returns the header, still without the states' lengths, and the states."""
    header: dict[str, Any] = {}
    if isinstance(subject, ConfiguredKernel):
        config = subject._config
        sizes = {"grid": config.grid, "block": config.block}
        header["launch"] = sizes if config.threads is None else {"threads": config.threads}
        if config.shared_bytes:
            header["launch"]["shared_bytes"] = config.shared_bytes
        subject = subject._kernel
    if isinstance(subject, Defined):
        header["functions"] = definition.encode(subject._definition)

    states = []
    if isinstance(subject, Kernel):
        header["kind"] = "jit" if isinstance(subject, JitKernel) else "kernel"
        states = [subject._state]
    elif isinstance(subject, Ufunc):
        header |= {"kind": "ufunc", "target": subject._target}
        states = [loop.state for loop in subject._loops]
    else:
        header["kind"] = "device function"
    return header, states


def to_bytes(subject: Storable) -> bytes:
    header, live_states = take_apart(subject)
    states = [state.serialize() for state in live_states]
    header["states"] = [len(state) for state in states]
    text = json.dumps(header, separators=(",", ":")).encode()
    return b"".join([_PREFIX.pack(MAGIC, _VERSION, len(text), zlib.crc32(text)), text, *states])


def from_bytes(data: bytes) -> Storable:
    """Touches no device. Damage raises `FormatError`, unless it is only in a binary."""
    if len(data) < _PREFIX.size or not data.startswith(MAGIC):
        raise FormatError("these bytes are not a stored kernel")
    _, version, length, checksum = _PREFIX.unpack_from(data)
    if version != _VERSION:
        raise FormatError(
            f"a stored kernel has format version {version}, but this devferry reads version "
            f"{_VERSION}; upgrade devferry"
        )
    end = _PREFIX.size + length
    text = data[_PREFIX.size : end]
    if len(text) != length or zlib.crc32(text) != checksum:
        raise FormatError("a stored kernel is damaged: its source does not match its checksum")
    try:
        header = json.loads(text)
        states = []
        for size in header["states"]:
            states.append(_core.KernelState.deserialize(data[end : end + size]))
            end += size
        if end != len(data):
            raise ValueError(f"it has {len(data)} bytes, not {end}")
        return _assemble(header, states)
    except (
        ValueError,
        TypeError,
        LookupError,
        SyntaxError,
        OverflowError,
        RecursionError,
    ) as error:
        raise FormatError(f"a stored kernel cannot be read: {error}") from None


def _assemble(header: dict[str, Any], states: list[_core.KernelState]) -> Storable:
    kernel: Kernel
    match header["kind"], states:
        case "device function", []:
            return DeviceFunction(definition.decode(header["functions"]))
        case "ufunc", [_, *_]:
            return Ufunc(definition.decode(header["functions"]), header["target"], states)
        case "jit", [state]:
            kernel = JitKernel(definition.decode(header["functions"]), state)
        case "kernel", [state]:
            kernel = Kernel.__new__(Kernel)
            kernel._state = state
        case kind, _:
            raise ValueError(f"there is no kind {kind!r} with {len(states)} states")
    match header.get("launch"):
        case None:
            return kernel
        case {"threads": threads} as sizes:
            return kernel.forall(threads, sharedmem=sizes.get("shared_bytes", 0))
        case {"grid": grid, "block": block} as sizes:
            return kernel[tuple(grid), tuple(block), None, sizes.get("shared_bytes", 0)]
    raise ValueError("its launch has no size")


def _reduce(subject: Storable) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    return _pickling.rebuild, (_pickling.VERSION, "kernel", to_bytes(subject))


def install_hooks() -> None:
    Storable.__reduce__ = _reduce  # type: ignore[assignment,method-assign]
    _pickling.register_reader(_pickling.VERSION, "kernel", from_bytes)
