"""`devferry inspect`, `verify` and `export`. None uses a device or loads a stored kernel."""

from __future__ import annotations

import argparse
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from devferry import _core
from devferry._command.terminal import Report, counted, progress_bar, size_text, table
from devferry._stores import locate
from devferry._trees import key_text

if TYPE_CHECKING:
    from devferry._core import _StoredLeaf

_LONGEST_VALUE = 200


def _summary(files: list[Report]) -> Report:
    return {
        "nbytes": sum(file["nbytes"] for file in files),
        "checksums": bool(files) and all(file["checksums"] for file in files),
        "files": files,
    }


def _summary_text(report: Report) -> str:
    tensors = counted(sum(file["tensors"] for file in report["files"]), "tensor")
    shards = f" in {len(report['files'])} files" if len(report["files"]) != 1 else ""
    return f"{tensors}, {size_text(report['nbytes'])}{shards}"


def verify(path: str) -> Report:
    with progress_bar("verifying", "B") as advance:
        return {"path": path, **_summary(_core.verify_checkpoint(locate(path), advance))}


def show_verdict(report: Report) -> Iterator[str]:
    verdict = "every checksum matches"
    if not report["checksums"]:
        verdict = "well formed, but with no checksums, so the values cannot be checked"
    yield f"{report['path']}: {verdict} ({_summary_text(report)})"


def export(given: argparse.Namespace) -> Report:
    with progress_bar("exporting", "B") as advance:
        tensors, files, nbytes, left_out = _core.export_checkpoint(
            locate(given.source),
            locate(given.destination),
            given.select,
            given.dtype,
            given.max_shard_size,
            not given.no_verify,
            advance,
        )
    counts = {"tensors": tensors, "files": files, "nbytes": nbytes}
    return {"path": given.destination, **counts, "left_out": left_out}


def show_export(report: Report) -> Iterator[str]:
    tensors, files = counted(report["tensors"], "tensor"), counted(report["files"], "file")
    yield f"{report['path']}: {tensors}, {size_text(report['nbytes'])} in {files}"
    if report["left_out"]:
        yield f"left out, because they are not arrays: {_shortened(', '.join(report['left_out']))}"


def _text_of(value: object) -> str:
    """Returns `repr(value)`, or hex for a huge integer, which Python may not print in decimal."""
    return hex(value) if type(value) is int and value.bit_length() > 1000 else repr(value)


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


def _describe_leaf(leaf: _StoredLeaf, users: Counter[Any]) -> Report:
    _, role, where, tensor, dtype, shape, strides, offset = leaf
    facts = {"type": "array", "nbytes": math.prod(shape) * dtype.itemsize}
    if role == "kernel":
        return facts | {"type": "kernel"}
    if tensor["is_sub_byte"]:
        return facts | {"dtype": tensor["dtype"], "shape": tensor["shape"]}
    facts |= {"dtype": str(dtype), "shape": shape}
    facts |= {key: tensor[key] for key in ("device", "kind", "shards") if key in tensor}
    if users[where] > 1:
        facts |= {"shares": tensor["name"], "strides": strides, "offset": offset}
    return facts


def inspect(path: str) -> Report:
    files, metadata, tree, leaves = _core.describe_checkpoint(locate(path))
    users = Counter(where for _, _, where, *_ in leaves)
    stored = {leaf[0]: _describe_leaf(leaf, users) for leaf in leaves}
    ordinals = itertools.count()

    def nodes(keys: tuple[str, ...], value: object) -> Iterator[Report]:
        node = {"name": ".".join(keys), "key": keys[-1] if keys else None, "depth": len(keys)}
        node["type"] = type(value).__name__
        if isinstance(value, dict | list | tuple):
            yield node | {"length": len(value)}
            for key, child in value.items() if isinstance(value, dict) else enumerate(value):
                yield from nodes((*keys, key_text(key)), child)
        else:
            yield node | (stored.get(next(ordinals)) or {"value": _text_of(value)})

    return {"path": path, **_summary(files), "metadata": metadata, "tree": list(nodes((), tree))}


def _cells(node: Report) -> tuple[str, ...]:
    if "length" in node:
        return (f"{node['type']} of {node['length']}",)
    if "value" in node:
        return (_shortened(node["value"]),)
    if node["type"] == "kernel":
        return "kernel", "", size_text(node["nbytes"]), ""
    place = node.get("device", "")
    if node.get("kind", "device") != "device":
        place += f" {node['kind']}"
    note = f"in {counted(node['shards'], 'shard')}" if "shards" in node else ""
    if node.get("shares", node["name"]) != node["name"]:
        note = f"view of {node['shares']} from byte {node['offset']}, strides {node['strides']}"
    return node["dtype"], str(node["shape"]), size_text(node["nbytes"]), place, note


def show_contents(report: Report) -> Iterator[str]:
    checksums = "with checksums" if report["checksums"] else "no checksums"
    yield f"{report['path']}: {_summary_text(report)}, {checksums}"
    for key, value in report["metadata"].items():
        yield f"metadata {key}: {_shortened(value)}"
    yield ""
    root, *below = report["tree"]
    rows = [("  " * (node["depth"] - 1) + node["key"], *_cells(node)) for node in below]
    yield from table(rows or [_cells(root)])
