"""Every call that accepts another library's array, and helpers that compare with PyTorch."""

import tempfile
from pathlib import Path

import numpy as np

import devferry as dv
from devferry import lang


@dv.jit("void(float32[:], float32[:])")
def assign(dst, src):
    dst[lang.grid(1)] = src[lang.grid(1)]


@dv.vectorize("float32(float32)")
def identity(x):
    return x


def saved_and_loaded(tree, **placement):
    with tempfile.TemporaryDirectory() as folder:
        dv.save(Path(folder, "state"), tree, durable=False)
        return dv.load(Path(folder, "state"), **placement)


def _filled(fill):
    def read(x, device):
        out = dv.zeros(4, "f4", device=device)
        fill(out, x)
        return out

    return read


def _queued(out, x):
    queue = dv.Queue(out.device)
    dv.copy(out, x, queue=queue)
    queue.synchronize()


def _into_numpy(x, device):
    out = np.zeros(4, "f4")
    dv.copy(out, x)
    return dv.view(out)


# Each returns an `Array` with the values of `x`, which holds four float32 elements.
READERS = {
    "to_device": lambda x, device: dv.to_device(x, device=device),
    "in a list": lambda x, device: dv.to_device([x], device=device)[0],
    "copy": _filled(dv.copy),
    "copy to NumPy": _into_numpy,
    "queued copy": _filled(_queued),
    "set": _filled(dv.Array.set),
    "set from a list": _filled(lambda out, x: out[None].set([x])),
    "kernel": _filled(lambda out, x: assign[4, 1](out, x)),
    "ufunc": lambda x, device: identity(x, device=device),
    "save": lambda x, device: saved_and_loaded({"x": x}, device=device)["x"],
    "bytes": lambda x, device: dv.view(dv.Buffer.to_device(x, device=device)).view("f4"),
}


def _read_into(dst, src):
    with tempfile.TemporaryDirectory() as folder:
        dv.save(Path(folder, "state"), {"x": src}, durable=False)
        dv.open(Path(folder, "state"))["x"].read_into(dst)


def _write_on_a_queue(dst, src):
    queue = dv.Queue(src.device)
    dv.copy(dst, src, queue=queue)
    queue.synchronize()


# Each writes the `Array` `src`, of four float32, into `dst`.
WRITERS = {
    "copy": dv.copy,
    "copy from NumPy": lambda dst, src: dv.copy(dst, src.get()),
    "queued copy": _write_on_a_queue,
    "get": lambda dst, src: src.get(dst),
    "a view's set": lambda dst, src: dv.view(dst).set(src),
    "copy to a view": lambda dst, src: dv.copy(dv.view(dst), src),
    "from_dlpack": lambda dst, src: dv.from_dlpack(dst).set(src),
    "copy_to_host": lambda dst, src: src.buffer.copy_to_host(dst),
    "a buffer's copy": lambda dst, src: dv.Buffer(dst).copy_from_device(src),
    "kernel": lambda dst, src: assign[4, 1](dst, src),
    "ufunc": lambda dst, src: identity(src.get(), out=dst),
    "read_into": _read_into,
}


def to_numpy(tensor):
    """The tensor's values, bit for bit, by PyTorch's own operations."""
    import torch

    plain = tensor.detach().resolve_conj().resolve_neg()
    fresh = torch.empty(plain.shape, dtype=plain.dtype).copy_(plain)
    data = bytes(fresh.flatten().view(torch.uint8).tolist())
    dtype = dv.empty(0, str(tensor.dtype).removeprefix("torch."), device="cpu").dtype
    return np.frombuffer(data, dtype).reshape(tensor.shape)


def assert_same_tensor(actual, expected):
    facts = [(type(t), t.dtype, t.shape, t.requires_grad) for t in (actual, expected)]
    assert facts[0] == facts[1]
    assert to_numpy(actual).tobytes() == to_numpy(expected).tobytes()
