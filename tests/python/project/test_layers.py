"""Each layer includes only its own headers and those of the layers before it."""

import re

import pytest

from support import ROOT

LAYERS = [
    "support",
    "threads",
    "layout",
    "hostcopy",
    "runtime",
    "array",
    "exchange",
    "kernel",
    "serial",
]
PUBLIC_HEADERS = {
    "support": ["error", "detail/small_vector"],
    "layout": ["dtype", "layout"],
    "runtime": ["buffer", "device", "placement", "pool", "queue"],
    "array": ["array", "copy"],
    "exchange": ["dlpack"],
    "kernel": ["kernel"],
    "serial": ["checkpoint", "devferry", "tree"],
}
LAYER_OF_HEADER = {
    f"devferry/{name}.hpp": layer for layer, names in PUBLIC_HEADERS.items() for name in names
}


def includes(path):
    return re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE)


def layer_of(header):
    return LAYER_OF_HEADER.get(header) or header.rsplit("/", 1)[0].removesuffix(
        "/simd"
    ).removesuffix("/packing").removesuffix("/format").removesuffix("/io")


def strays(folder, allowed):
    files = sorted((ROOT / "src" / folder).rglob("*.[ch]pp"))
    assert files
    return [
        (path.name, header)
        for path in files
        for header in includes(path)
        if layer_of(header) not in allowed
    ]


def test_every_folder_has_its_place():
    folders = {path.name for path in (ROOT / "src").iterdir() if path.is_dir()}
    assert folders == {*LAYERS, "backends"}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_uses_only_earlier_ones_and_no_back_end(layer):
    assert strays(layer, LAYERS[: LAYERS.index(layer) + 1]) == []


@pytest.mark.parametrize("name", ["cpu", "cuda", "opencl", "sycl"])
def test_a_back_end_uses_only_the_runtime(name):
    allowed = [*LAYERS[: LAYERS.index("runtime") + 1], f"backends/{name}"]
    if name == "sycl":
        allowed.append("backends/opencl")  # Intel's runtime stands on the same loader.
    assert strays(f"backends/{name}", allowed) == []


def test_public_headers_include_only_public_ones_of_earlier_layers():
    for path in (ROOT / "include").rglob("*.hpp"):
        own = LAYERS.index(LAYER_OF_HEADER[str(path.relative_to(ROOT / "include"))])
        assert all(LAYERS.index(LAYER_OF_HEADER[header]) <= own for header in includes(path)), path


def test_the_bindings_write_no_field_of_the_cores_memory():
    write = re.compile(r"memory(?:\(\))?(?:->|\.)[\w.]+(?: [|&+-]?= |\.(?:push|emplace)_back)")
    assert write.search("buffer.memory()->region.keeper = owner;")
    files = sorted((ROOT / "bindings").rglob("*.[ch]pp"))
    assert files
    assert [path.name for path in files if write.search(path.read_text())] == []
