"""The file format: compatibility with the safetensors package in both directions, and damage."""

import itertools
import json
import os
import pickle
import re
import struct
import zipfile

import google_crc32c
import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import devferry as dv
from checkpoint_files import entry, flip, join, split
from support import DTYPES, NUMBERS, VIEWS, assert_same, noise, ramp

CODES = {
    **{"BOOL": "?", "U8": "u1", "I8": "i1", "U16": "u2", "I16": "i2", "U32": "u4", "I32": "i4"},
    **{"U64": "u8", "I64": "i8", "F16": "f2", "F32": "f4", "F64": "f8", "C64": "c8"},
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def crc(data):
    return f"{google_crc32c.value(bytes(data)):08x}"


def seal(path, header, data):
    """Writes a checkpoint with a correct header checksum, even if the header is invalid."""
    raw = join(json.dumps(header, separators=(",", ":")).encode())
    path.write_bytes(raw[:67] + crc(raw[:67] + raw[75:]).encode() + raw[75:] + data)


def test_a_fortran_array_is_stored_in_c_order(path):
    dv.save(path, {"m": np.asfortranarray(ramp(2, 3))})
    assert split(path)[1] == ramp(6).tobytes()
    assert_same(safetensors.numpy.load_file(path)["m"], ramp(2, 3))


def test_safetensors_reads_ordinary_tensors(path, device):
    expected = {f"views.{name}": view(ramp(4, 5, 6)) for name, view in VIEWS.items()}
    views = {name: view(dv.to_device(ramp(4, 5, 6), device=device)) for name, view in VIEWS.items()}
    others = {str(dtype): ramp(3, dtype=dtype) for dtype in NUMBERS if dtype != "c16"}
    others["broadcast"] = np.broadcast_to(ramp(3), (2, 3))
    tree = {"views": views, **others, "big": ramp(3, dtype=">f4"), "step": 1}
    dv.save(path, tree, metadata={"format": "pt"})
    expected |= {**others, "big": ramp(3, dtype="f4")}
    with safetensors.safe_open(path, "np") as file:
        assert (set(file.keys()), file.metadata()["format"]) == (set(expected), "pt")
        for name, host in expected.items():
            assert_same(file.get_tensor(name), host)


@pytest.mark.parametrize("metadata", [None, {"run": "a"}, {"format": "pt"}, {"format": "flax"}])
def test_a_framework_is_named_for_hugging_face_but_only_the_caller_s_is_shown(metadata, path):
    """accelerate and huggingface_hub refuse a file whose metadata has no such "format"."""
    dv.save(path, {"w": ramp(2)}, metadata=metadata)
    with safetensors.safe_open(path, "np") as file:
        assert file.metadata()["format"] == (metadata or {}).get("format", "pt")
    index = path.with_name("model.safetensors.index.json")
    index.write_text(json.dumps({"weight_map": {"w": path.name}}))
    for given in (path, index):
        with dv.open(given) as file:
            assert file.metadata == (metadata or {})


def test_safetensors_opens_whatever_we_write(path):
    host = ramp(10)
    odd = [noise(3, dtype) for dtype in [*DTYPES, *CODES.values()]]
    for tree in ({}, None, host, [host[:6], host[4:]], odd, dv.jit("def f(a): a[0] = 1")):
        dv.save(path, tree)
        header, data = split(path)
        tensors = safetensors.deserialize(path.read_bytes())
        assert len(tensors) == len(header) - 1
        for name, tensor in tensors:
            begin = path.stat().st_size - len(data) + header[name]["data_offsets"][0]
            assert begin % np.dtype(CODES[tensor["dtype"]]).itemsize == 0


def test_each_dtype_is_written_with_its_code(path):
    dv.save(path, {code: noise(2, dtype) for code, dtype in CODES.items()} | {"x": noise(2, "c16")})
    tensors = dict(safetensors.deserialize(path.read_bytes()))
    assert (tensors["x"]["dtype"], tensors["x"]["shape"]) == ("U8", [2, 16])
    for code, dtype in CODES.items():
        assert (tensors[code]["dtype"], tensors[code]["data"]) == (code, noise(2, dtype).tobytes())


@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))))
def test_a_dense_array_stays_ordinary_under_its_views(axes, path, device):
    host = ramp(4, 5, 6).transpose(axes)
    whole = dv.to_device(host, device=device)
    views = {name: view for name, view in VIEWS.items() if name not in ("whole", "transposed")}
    dv.save(path, {"row": whole[1], "w": whole} | {name: v(whole) for name, v in views.items()})
    stock = safetensors.numpy.load_file(path)
    assert sum(tensor.nbytes for tensor in stock.values()) == host.nbytes
    assert_same(stock["w"], host)
    loaded = dv.load(path)
    loaded["w"][...] = -host
    for name, view in views.items():
        assert_same(loaded[name], view(-host))


def test_a_reversed_dense_array_stays_ordinary_too(path):
    whole = ramp(4, 5, 6)[::-1].T[::-1]
    views = [whole[1:, ::-2, 1], whole[2].T]
    dv.save(path, {"views": views, "w": whole})
    assert_same(safetensors.numpy.load_file(path)["w"], whole)
    for loaded, view in zip(dv.load(path)["views"], views, strict=True):
        assert_same(loaded, view)


def test_views_that_cannot_follow_a_fortran_array_into_c_order(path):
    flat = ramp(12)
    views = [flat.reshape(3, 4).T, flat[2:7], flat.view("i8")[1:3], flat.view("i2")[1::2]]
    for view in views[1:]:
        dv.save(path, [views[0], view])
        whole, part = dv.load(path)
        assert whole.buffer is part.buffer
        assert_same(whole, views[0])
        assert_same(part, view)


def test_checksums_match_an_independent_implementation(path):
    dv.save(path, [noise(size, "u1", size) for size in (0, 1, 7, 3073, 65536, 200_001)])
    header, data = split(path)
    metadata = header.pop("__metadata__")
    block = json.loads(metadata["devferry.manifest"])["block_size"]
    tensors = [data[slice(*tensor["data_offsets"])] for tensor in header.values()]
    blocks = [one[i : i + block] for one in tensors for i in range(0, len(one), block)]
    assert metadata["devferry.blocks"] == "".join(map(crc, blocks))
    head = path.read_bytes()[: -len(data)]
    assert metadata["devferry.crc32c"] == head[67:75].decode() == crc(head[:67] + head[75:])


def small_checkpoint(path):
    weights = ramp(2, 3)
    tree = {"w": weights, "row": weights[1], "b": ramp(3, dtype="u1"), "n": [1.5, "x"]}
    dv.save(path, tree, metadata={"k": "v"}, durable=False)
    return path.read_bytes()


def test_any_changed_byte_is_refused(path):
    """Tries every value for the leading bytes, which tell our files from plain safetensors."""
    raw = small_checkpoint(path)
    with path.open("r+b", buffering=0) as file:
        for position, byte in enumerate(raw):
            values = range(256) if position < 130 else {byte ^ 1, byte ^ 32, *b' "\\},:\0'}
            for value in set(values) - {byte}:
                os.pwrite(file.fileno(), bytes([value]), position)
                with pytest.raises(dv.FormatError) as caught:
                    dv.load(path)
                if position >= len(raw) - 27:
                    name = "b" if position >= len(raw) - 3 else "w"
                    assert f"tensor '{name}' is damaged" in str(caught.value)
            os.pwrite(file.fileno(), bytes([byte]), position)
    assert_same(dv.load(path)["row"], ramp(2, 3)[1])


def test_any_truncation_or_addition_is_refused(path):
    raw = small_checkpoint(path)
    for size in [len(raw) + 1, *reversed(range(len(raw)))]:
        os.truncate(path, size)
        named = "truncated: tensor '[wb]'" if len(raw) - 27 <= size < len(raw) else None
        for read in (dv.load, dv.open):
            with pytest.raises(dv.FormatError, match=named):
                read(path)


def test_damage_in_any_block_is_found_on_each_target(path, device):
    dv.save(path, {"big": noise(5 << 20), "code": dv.jit("def f(a): a[0] = 1")}, durable=False)
    for position, name in [(-1, "code"), (-(5 << 20), "big"), (-100_000, "big")]:
        flip(path, position)
        with pytest.raises(dv.FormatError, match=f"'{name}' is damaged"):
            dv.load(path, device=device, trust_code=True)
        flip(path, position)


def test_truncation_while_open(path):
    small_checkpoint(path)
    with dv.open(path) as file:
        os.truncate(path, 100)
        with pytest.raises(dv.FormatError, match="truncated"):
            file["w"].read()


def test_a_newer_version_is_refused(path):
    path.write_bytes(small_checkpoint(path).replace(b'version":"1"', b'version":"2"'))
    with pytest.raises(dv.FormatError, match=r"version '2'.*upgrad"):
        dv.load(path)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("tree", {"view": [0, 0, [7], [4], 0]}, "outside tensor 'w'"),
        ("tree", {"view": [0, 0, [2], [-4], 0]}, "outside tensor 'w'"),
        ("tree", {"view": [0, 0, [2**40, 2**40], [0, 0], 0]}, "overflows"),
        ("tree", {"view": [0, 1, [], [], 0]}, "index 1"),
        ("tree", {"tensor": 2}, "index 2"),
        ("tree", {"pickle": "80"}, "unknown tag"),
        ("tree", {"dict": ["a"]}, "no value"),
        ("tree", {"dict": [None, 1]}, "key"),
        ("tree", {"dict": ["a", 1, "a", 2]}, "twice"),
        ("tree", {"scalar": [0, "00"]}, "scalar"),
        ("tree", {"int": "12"}, "malformed"),
        ("tree", json.loads("[" * 101 + "]" * 101), "limit of 100"),
        ("dtypes", [{"name": "x", "itemsize": 4, "parts": [[2, 4, 4, False]]}], "inside 4 bytes"),
        (
            "dtypes",
            [{"name": "float128", "itemsize": 16, "parts": [[0, 16, 16, False]], "long_double": 9}],
            "long double",
        ),
        ("block_size", 0, "block size"),
        ("places", [["cpu:x", "device", 2]], "no device"),
        ("places", [], "no place"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_sealed_but_false_manifest_is_refused(field, value, message, path):
    small_checkpoint(path)
    header, data = split(path)
    seal(path, header, data)
    assert dv.load(path)["n"] == [1.5, "x"]
    metadata = header["__metadata__"]
    manifest = json.loads(metadata["devferry.manifest"]) | {field: value}
    metadata["devferry.manifest"] = json.dumps(manifest)
    seal(path, header, data)
    with pytest.raises(dv.FormatError, match=message):
        dv.load(path)


@pytest.mark.parametrize(
    "name", ["object", "{'a': object at 0} in 8 bytes", "pixel", "{'a': ", "a8", "int", "int64!"]
)
def test_a_stored_dtype_never_becomes_a_pointer(name, path):
    dv.save(path, noise(2, "M8[s]"))
    header, data = split(path)
    metadata = header["__metadata__"]
    metadata["devferry.manifest"] = metadata["devferry.manifest"].replace("datetime64[s]", name)
    seal(path, header, data)
    assert_same(dv.load(path), noise(2, "V8"))


def test_a_field_s_name_may_be_escaped_as_another_python_would(path):
    """An older Python escapes the letters that its Unicode tables lack."""
    host = noise(2, [("é", "i4")])
    dv.save(path, host)
    header, data = split(path)
    metadata = header["__metadata__"]
    assert "'é'" in metadata["devferry.manifest"]
    metadata["devferry.manifest"] = metadata["devferry.manifest"].replace("é", r"\\xe9")
    seal(path, header, data)
    assert_same(dv.load(path), host)


def test_files_of_the_safetensors_package(path, device):
    tensors = {"a.b": ramp(2, 3), "empty": ramp(0, 3), "0-d": np.array(1.5), "big": noise(5 << 20)}
    safetensors.numpy.save_file(tensors, path, {"format": "np"})
    loaded = dv.load(path, device=device)
    assert loaded.keys() == tensors.keys()
    with dv.open(path) as file:
        assert file.metadata == {"format": "np"}
        for name, host in tensors.items():
            assert loaded[name].device == device
            assert_same(loaded[name], host)
            assert_same(file[name].read(device=device), host)


def test_every_dtype_misaligned_and_out_of_order(path, device):
    header, data = {"odd": entry("U8", [1], 0, 1)}, b"x"
    for code, dtype in CODES.items():
        values = noise((3, 2), dtype).tobytes()
        header[code] = entry(code, [3, 2], len(data), len(data) + len(values)) | {"extra": [{}]}
        data += values
    text = json.dumps({"__metadata__": None} | dict(reversed(header.items())))
    path.write_bytes(join(f" \n{text} ".encode(), data))
    assert len(safetensors.deserialize(path.read_bytes())) == len(header)
    loaded = dv.load(path, device=device)
    with dv.open(path) as file:
        for code, dtype in CODES.items():
            assert_same(loaded[code], noise((3, 2), dtype))
            assert_same(file[code][1:, 1].read(device=device), noise((3, 2), dtype)[1:, 1])


@pytest.mark.parametrize(
    ("code", "shape", "packed"),
    [("F4", [2, 4], (2, 2)), ("F4", [2, 3], (3,)), ("F6_E2M3", [4], (3,)), ("F6_E3M2", [0], (0,))],
)
def test_elements_of_less_than_a_byte_load_as_their_packed_bytes(code, shape, packed, path):
    expected = np.arange(1, 1 + np.prod(packed), dtype="u1").reshape(packed)
    path.write_bytes(join({"q": entry(code, shape, 0, expected.size)}, expected.tobytes()))
    assert_same(dv.load(path)["q"], expected)
    assert_same(dv.load_into(path, {"q": np.zeros_like(expected)})["q"], expected)
    with dv.open(path) as file:
        assert_same(file["q"].read(), expected)


ONE = json.dumps(entry("U8", [1], 0, 1))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (join({"t": entry("U8", [2**50], 0, 2**50)}, b"x"), "truncated: tensor 't'"),
        (join({"t": entry("F32", [2**50], 0, 4)}, b"xxxx"), "does not fit shape"),
        (join({"t": entry("F32", [2**32, 2**32], 0, 0)}), "overflows"),
        (join({"t": entry("F32", [0, 2**62, 2**62], 0, 0)}), "overflows"),
        (join({"t": entry("U8", [2**64], 0, 0)}), "oversized"),
        (join({"t": entry("U8", [-1], 0, 0)}), "negative"),
        (join({"t": entry("U8", [1] * 65, 0, 1)}, b"x"), "limit of 64"),
        (join({"t": entry("U8", [1], 1, 0)}, b"x"), "no range"),
        (join({"t": entry("U8", [1], 1, 2)}, b"xx"), "gap"),
        (join({"t": entry("U8", [1], 0, 1), "u": entry("U8", [1], 0, 1)}, b"x"), "overlaps"),
        (join({"t": entry("F128", [], 0, 16)}, bytes(16)), "'F128' is unknown"),
        (join({"\x1b[2J\x9b": {}}), re.escape(r"'\x1b[2J\x9b' is invalid")),
        (join({"__metadata__": {"step": 1}}), "metadata"),
        (join(f'{{"t": {ONE}, "t": {ONE}}}'.encode(), b"x"), "twice"),
        (join(b"{}\0\0"), "invalid JSON"),
        (join(b'{"\xff": 1}'), "invalid JSON"),
        (join(b'{"t":' + b"[" * 100_000), "limit of 100"),
        (struct.pack("<Q", 10**8 + 1) + b"{}", "limit of 100 MB"),
        (struct.pack("<Q", 10**8) + b"{}", "truncated"),
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
        (pickle.dumps(0x1950A86A20F9469CFC6C, 2), r"pickle.*\.pt"),
        (b"<!DOCTYPE html>", "web page"),
        (b"hello, world", "text, so no safetensors file"),
        (bytes(range(20)), "damaged, or no safetensors file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused_before_anything_is_allocated(contents, message, path):
    path.write_bytes(contents)
    with pytest.raises(dv.FormatError, match=message) as caught:
        dv.load(path, allocator=lambda nbytes: pytest.fail(f"asked for {nbytes} bytes"))
    assert path.name in str(caught.value)


def test_other_formats_are_named(tmp_path):
    np.savez(tmp_path / "a.npz", x=ramp(3))
    np.save(tmp_path / "a.npy", ramp(3))
    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("a/data.pkl", pickle.dumps({}))
    for suffix, maker in [("npz", "NumPy"), ("npy", "NumPy"), ("pt", "PyTorch")]:
        with pytest.raises(dv.FormatError, match=rf"it is a {maker} \.{suffix}"):
            dv.load(tmp_path / f"a.{suffix}")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(dv.FormatError, match="not a regular file"):
        dv.load(tmp_path / "pipe")
    with pytest.raises(FileNotFoundError, match="absent"):
        dv.load(tmp_path / "absent")
