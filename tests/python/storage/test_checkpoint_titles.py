"""Records whose fields have titles, as PyOpenCL's vector types do."""

import json

import numpy as np
import pytest
from pyopencl import cltypes

import devferry as dv
from checkpoint_files import split
from devferry._command import main
from support import NESTED, assert_same, noise

UNTITLED = np.dtype([(name, "f4") for name in cltypes.float4.names])
DTYPES = [
    *cltypes.vec_types.values(),
    UNTITLED,
    np.dtype([(("at", "p"), cltypes.float3), ("in", [("v", cltypes.int2, (2,))], (3,))]),
    np.dtype([(('it\'s "x"): é\\', "a"), ">f4"), (("", "b"), "u1"), ((np.str_("t"), "c"), ">i2")]),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def test_titles_come_back(path, device, capsys):
    arrays = [noise(3, dtype) for dtype in DTYPES]
    buffers = [dv.Buffer.to_device(array.base, device=device) for array in arrays]
    tree = [dv.Array(3, dtype, buffer=one) for dtype, one in zip(DTYPES, buffers, strict=True)]
    dv.save(path, tree, durable=False)
    assert main(["inspect", "--json", str(path)]) == 0
    _, *nodes = json.loads(capsys.readouterr().out)["tree"]
    with dv.open(path) as file:
        for array, loaded, entry, node in zip(
            arrays, dv.load(path), file.values(), nodes, strict=True
        ):
            assert_same(loaded, array)
            assert_same(entry.read(), array)
            assert_same(entry.read_into(np.zeros_like(array)), array)
            assert loaded.dtype.fields == entry.dtype.fields == array.dtype.fields
            assert node["dtype"] == str(loaded.dtype)


def test_scalars_fields_and_aliases(path):
    host = noise(3, cltypes.float4)
    dv.save(path, {"titled": host, "plain": host.view(UNTITLED), "one": host[1]})
    loaded = dv.load(path)
    assert (loaded["titled"].dtype, loaded["plain"].dtype) == (cltypes.float4, UNTITLED)
    assert loaded["titled"].buffer is loaded["plain"].buffer
    assert (loaded["one"].dtype, loaded["one"].tobytes()) == (cltypes.float4, host[1].tobytes())
    with dv.open(path) as file:
        assert_same(file["titled"]["y"].read(), host["s1"])
        assert_same(file["titled"].read_into(np.zeros(3, UNTITLED)), host.view(UNTITLED))


def test_copies_ignore_titles(device):
    host, plain = noise(3, cltypes.float4), dv.zeros(3, UNTITLED, device=device)
    dv.copy(plain, host)
    assert_same(plain.get(np.zeros_like(host)), host)


def test_the_stored_names(path):
    dv.save(path, [noise(1, cltypes.int2), noise(1, NESTED["point"])])
    manifest = json.loads(split(path)[0]["__metadata__"]["devferry.manifest"])
    assert [dtype["name"] for dtype in manifest["dtypes"]] == [
        "{('x', 's0'): int32 at 0, ('y', 's1'): int32 at 4} in 8 bytes",
        "{'x': float32 at 0, 'y': float64 at 4} in 12 bytes",
    ]
