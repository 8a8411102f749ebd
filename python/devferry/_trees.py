"""What counts as a container, an object with state, or a leaf, for `save` and the loaders alike.

A file never names a type. What is not plain comes back through a template, or from the few origins
that are listed here.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import copy
import dataclasses
import enum
import importlib
import operator
import sys
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from devferry import _core
from devferry._shards import SeveralBoxes, Shard, boxes_of_jax_array

Items = list[tuple[Any, Any]]

_ARRAY_PROTOCOLS = (
    "__array__",
    "__array_interface__",
    "__cuda_array_interface__",
    "__dlpack__",
    "__sycl_usm_array_interface__",
)


class Node(NamedTuple):
    """A container, taken apart."""

    items: Items
    rebuild: Callable[[Items], Any]
    # Whether `rebuild` needs exactly the keys of `items`, in their order.
    is_fixed: bool = True
    # A wrapper around one array, such as Flax's `Param`, adds nothing to that array's name.
    is_wrapper: bool = False


def is_instance(subject: object, module: str, name: str) -> bool:
    """False if the module has not been imported, or is only a mock."""
    cls = getattr(sys.modules.get(module), name, None)
    return isinstance(cls, type) and isinstance(subject, cls)


def is_dtensor(subject: object) -> bool:
    return is_instance(subject, "torch.distributed.tensor", "DTensor")


def key_text(key: Any) -> str:
    """A key's part of a dotted name."""
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, bool) or not isinstance(key, int | np.integer):
        raise TypeError(f"a key must be a str or an int, not the {type(key).__name__} {key!r}")
    number = operator.index(key)
    return f"{number:d}" if -(2**63) <= number < 2**63 else hex(number)


def _is_array_like(subject: Any) -> bool:
    if any(hasattr(subject, name) for name in _ARRAY_PROTOCOLS):
        return True
    with contextlib.suppress(TypeError):
        memoryview(subject).release()
        return True
    return False


def has_state(subject: object) -> bool:
    """Whether the object stands for its `state_dict()`."""
    return (
        callable(getattr(subject, "state_dict", None))
        and callable(getattr(subject, "load_state_dict", None))
        and not isinstance(subject, type | dict | list | tuple)
        and not _is_array_like(subject)
    )


def _values(items: Items) -> list[Any]:
    return [value for _, value in items]


def _rebuild_mapping(original: Mapping[Any, Any], items: Items) -> Mapping[Any, Any]:
    """A mapping of the original's type, or a dict if there is no telling how to make one."""
    plain = dict(items)
    cls: Any = type(original)
    if cls is dict:
        return plain

    def refill() -> Any:
        # A copy keeps the attributes, such as a default factory.
        twin: Any = copy.copy(original)
        if getattr(original, "__dict__", None) is original:  # Its items are its attributes.
            twin.__dict__ = twin
        twin.clear()
        for key, value in items:
            twin[key] = value
        return twin

    # The copy of any other mapping could share its contents with the original.
    ways: list[Callable[[], Any]] = [lambda: cls(plain), lambda: cls(**plain)]
    for make in [refill, *ways] if isinstance(original, dict | collections.UserDict) else ways:
        with contextlib.suppress(Exception):
            rebuilt: Mapping[Any, Any] = make()
            if rebuilt is not original and rebuilt.keys() == plain.keys():
                return rebuilt
    return plain


def _rebuild_sequence(original: list[Any] | tuple[Any, ...], items: Items) -> Any:
    cls: Any = type(original)
    if hasattr(cls, "_make"):
        return cls._make(_values(items))
    with contextlib.suppress(Exception):
        if len(rebuilt := cls(_values(items))) == len(items):
            return rebuilt
    return _values(items) if isinstance(original, list) else tuple(_values(items))


def _rebuild_dataclass(original: Any, items: Items) -> Any:
    """Skips `__init__`, which need not take every field, and may change what it is given."""
    twin = copy.copy(original)
    for name, value in items:
        object.__setattr__(twin, name, value)
    return twin


def _split_jax_node(subject: object) -> Node | None:
    if (tree_util := sys.modules.get("jax.tree_util")) is None:
        return None
    children, structure = tree_util.tree_flatten_with_path(subject, lambda x: x is not subject)
    if len(children) == 1 and children[0][1] is subject:
        return None
    items = []
    for position, ((entry,), child) in enumerate(children):
        key = next((getattr(entry, a) for a in ("name", "key", "idx") if hasattr(entry, a)), None)
        items.append((key if isinstance(key, str) or type(key) is int else position, child))
    is_wrapper = len(items) == 1 and hasattr(type(subject), "__jax_array__")
    return Node(items, lambda new: structure.unflatten(_values(new)), is_wrapper=is_wrapper)


def split(subject: Any) -> Node | None:
    """None for a leaf, and for an object with state."""
    if isinstance(subject, list | tuple):
        is_named = hasattr(subject, "_make")
        return Node(list(enumerate(subject)), lambda new: _rebuild_sequence(subject, new), is_named)
    if not isinstance(subject, dict):
        if has_state(subject):
            return None
        # JAX comes first, because it knows which fields are static, such as a model's function.
        node = _split_jax_node(subject)
        if _is_array_like(subject) and not (node and node.is_wrapper):
            return None
        if node is not None:
            return node
    if isinstance(subject, Mapping):
        return Node(list(subject.items()), lambda new: _rebuild_mapping(subject, new), False)
    if dataclasses.is_dataclass(subject) and not isinstance(subject, type):
        items = [
            (field.name, getattr(subject, field.name)) for field in dataclasses.fields(subject)
        ]
        return Node(items, lambda new: _rebuild_dataclass(subject, new))
    return None


def _is_scalar_type(subject: object) -> bool:
    """Whether it is a class such as `np.float32` or `jnp.float32`."""
    return isinstance(subject, type) and (
        issubclass(subject, np.generic) or isinstance(getattr(subject, "dtype", None), np.dtype)
    )


def _parse_numpy_dtype(text: str) -> np.dtype[Any]:
    if not text.startswith(("[", "{", "(")):
        return _core.parse_dtype(text)
    dtype: np.dtype[Any] = np.dtype(ast.literal_eval(text))
    return dtype


def _parse_torch_dtype(text: str) -> Any:
    dtype = vars(sys.modules["torch"]).get(text)
    if not is_instance(dtype, "torch", "dtype"):
        raise ValueError(f"PyTorch has no dtype {text!r}")
    return dtype


def as_numpy_dtype(dtype: Any) -> Any:
    """Turns a dtype of PyTorch's into its name, and leaves any other as it is."""
    return str(dtype).removeprefix("torch.") if is_instance(dtype, "torch", "dtype") else dtype


def describe_as_text(subject: Any) -> tuple[str, str] | None:
    """The string that stands for a path or a dtype, and its origin."""
    if isinstance(subject, PurePath):
        return str(subject), "path"
    if is_instance(subject, "torch", "dtype"):
        return as_numpy_dtype(subject), "torch dtype"
    if not isinstance(subject, np.dtype) and not _is_scalar_type(subject):
        return None
    dtype = np.dtype(subject)
    with contextlib.suppress(TypeError, ValueError, SyntaxError):
        if _parse_numpy_dtype(str(dtype)) == dtype:
            return str(dtype), "numpy dtype"
    raise TypeError(f"the dtype {dtype} cannot be rebuilt from its name")


def revive(value: Any, origin: str, template: object) -> Any:
    """Gives a plain value the template's type, or else its origin's. Raises for a wrong value."""
    if isinstance(template, enum.Enum):
        for member in type(template):
            if (text := describe_as_text(member.value)) and text[0] == value:
                return member
        try:
            return type(template)(value)
        except ValueError:
            if value is not None:
                raise
    if not isinstance(value, str):
        return value
    if isinstance(template, PurePath):
        return type(template)(value)
    if _is_scalar_type(template):
        dtype = _parse_numpy_dtype(value)
        if np.dtype(template) == dtype:  # type: ignore[call-overload]
            return template
        return dtype.type
    origin = (describe_as_text(template) or ("", "" if type(template) is str else origin))[1]
    if origin == "torch dtype" and "torch" in sys.modules:
        return _parse_torch_dtype(value)
    if origin == "numpy dtype":
        return _parse_numpy_dtype(value)
    return Path(value) if origin == "path" else value


def is_jax_key(subject: Any) -> bool:
    """Whether a JAX array, or the description of one, holds random keys."""
    jax = sys.modules["jax"]
    return bool(jax.dtypes.issubdtype(subject.dtype, jax.dtypes.prng_key))


def _stand_in_for_jax(array: Any, is_collective: bool) -> tuple[Any, str]:
    if not is_jax_key(array):
        origin = "jax weak" if array.weak_type else "jax"
    else:
        random = sys.modules["jax"].random
        array, origin = random.key_data(array), f"jax key {random.key_impl(array)}"
    if array.is_fully_addressable and (not is_collective or array.is_fully_replicated):
        return array, origin
    return boxes_of_jax_array(array), origin


def _stand_in_for_shard(shard: Shard) -> tuple[Any, str]:
    is_tensor = is_instance(shard.local, "torch", "Tensor") and not is_dtensor(shard.local)
    local, origin = (shard.local, "torch") if is_tensor else stand_in(shard.local, False)
    if origin is None or isinstance(local, tuple | str):
        raise TypeError(f"a shard's local part cannot be a {type(shard.local).__name__}")
    return ((local, (shard.shape, shard.offset)),), origin


def stand_in(subject: Any, is_collective: bool) -> tuple[Any, str | None]:
    """What `save` stores for an object that it does not know itself.

    Returns a tree and None, or else a string, an array or `Boxes`, and the origin to record for it.
    """
    if is_instance(subject, "jax", "Array"):
        return _stand_in_for_jax(subject, is_collective)
    if isinstance(subject, Shard):
        return _stand_in_for_shard(subject)
    if isinstance(subject, SeveralBoxes):
        return subject.boxes, ""
    if is_dtensor(subject):
        return importlib.import_module("devferry.interop._dtensor").boxes_of(subject), "torch"
    if isinstance(subject, np.ndarray | bytes):
        return subject, "bytes" if isinstance(subject, bytes) else "numpy"
    if isinstance(subject, enum.Enum):
        return subject.value, None
    if text := describe_as_text(subject):
        return text
    if has_state(subject):
        return subject.state_dict(), None
    if (node := split(subject)) is None:
        return subject, ""
    if node.is_wrapper:
        return node.items[0][1], None
    if len(items := dict(node.items)) < len(node.items):
        raise ValueError(f"two children of this {type(subject).__name__} have the same key")
    return items, None
