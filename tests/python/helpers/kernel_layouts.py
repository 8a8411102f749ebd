"""Layouts that together cover every kind of copy kernel, each with the kernel it should get."""

import numpy as np

import devferry as dv
from support import assert_same, noise

# No extent is a multiple of its tile size. Each entry is (dtype, shape, view, the text expected
# from `explain`).
LAYOUTS = {
    "gather-1": ("u1", (37, 91), lambda a: a[::-1, ::3], "gather/scatter of 1-byte"),
    "gather-2": ("i2", (37, 91), lambda a: a[::-1, ::-1], "gather/scatter of 2-byte"),
    "gather-4": ("f4", (9, 11, 13), lambda a: a[::-1, 1:, 2:], "gather/scatter of 4-byte"),
    "gather-8": ("f4", (37, 9, 6), lambda a: a.transpose(1, 0, 2), "gather/scatter of 8-byte"),
    "gather-16": ("u1", (41, 33, 48), lambda a: a[::-1, ::2], "gather/scatter of 16-byte"),
    "many-axes": ("u1", (2,) * 12, lambda a: a.T, "tiled transpose of 1-byte items in 2-byte"),
    "tile-1": ("u1", (131, 77), lambda a: a.T, "tiled transpose of 1-byte words"),
    "tile-1-wide": ("u1", (3, 136, 200), lambda a: a.transpose(0, 2, 1), "1-byte items in 8-byte"),
    "tile-2-wide": ("i2", (132, 76), lambda a: a.T, "2-byte items in 8-byte"),
    "tile-4": ("f4", (67, 131), lambda a: a[::-1, ::-1].T, "tiled transpose of 4-byte words"),
    "tile-4-wide": ("f4", (3, 5, 12, 7, 20), lambda a: a.transpose(3, 1, 4, 0, 2), "in 16-byte"),
    "tile-8-wide": ("f8", (70, 38), lambda a: a.T, "8-byte items in 16-byte"),
    "tile-16": ("c16", (35, 67), lambda a: a.T, "tiled transpose of 16-byte words"),
    "tile-narrow": ("f4", (701, 11), lambda a: a.T, "256 x 16 a tile"),
    "tile-flat": ("i2", (2, 3, 701), lambda a: a[..., ::2].transpose(0, 2, 1), "4 x 256 a tile"),
    "planes-1": ("u1", (2, 4208, 3), lambda a: a.transpose(0, 2, 1), "deinterleaving 3 channels"),
    "planes-4": ("f4", (301, 8), lambda a: a.T[:, :, None], "deinterleaving 8 channels"),
    "pixels-1": ("u1", (2, 3, 4208), lambda a: a[:, ::-1].transpose(0, 2, 1), " interleaving 3"),
    "pixels-2": ("i2", (4, 1100), lambda a: a.T, " interleaving 4 channels of 2-byte items in 8"),
}

# Layouts whose strides rule out wide words, and which get 16-byte words all the same.
REALIGNED = {
    "crop": ("u1", (300, 257), lambda a: a[-5:3:-1, 1:-3], "rows of 1-byte pixels"),
    "bgr": ("u1", (131, 173, 3), lambda a: a[..., ::-1], "(alignment 1, bytes 2 1 0)"),
    "mirror": ("f4", (71, 83, 3), lambda a: a[:, ::-1], "(alignment 4, stride -12)"),
    "odd-planes": ("u1", (131, 173, 3), lambda a: a.transpose(2, 0, 1), "to 3 planes"),
    "odd-pixels": ("u1", (3, 131, 173), lambda a: a.transpose(1, 2, 0), "from 3 planes"),
    "odd-tile-1": ("u1", (257, 259), lambda a: a.T, "tiled transpose of 1-byte pixels"),
    "odd-tile-2": ("i2", (183, 185), lambda a: a.T, "tiled transpose of 2-byte pixels"),
    "rotation": ("u1", (131, 173, 3), lambda a: a.transpose(1, 0, 2)[::-1], "stride -3"),
    "pixel-tile": ("f4", (71, 83, 3), lambda a: a.transpose(1, 0, 2), "transpose of 12-byte"),
}
LAYOUTS |= REALIGNED


def copy_layout(name, device, *, check=True):
    """Copies the view into the middle of a buffer, and returns what `explain` said."""
    dtype, shape, view, _ = LAYOUTS[name]
    host = noise(shape, dtype)
    src = view(dv.to_device(host, device=device))
    expected = np.zeros(src.size + 128, dtype)
    whole = dv.to_device(expected, device=device)
    dst = whole[64:-64].reshape(src.shape)
    dv.copy(dst, src)
    if check:
        expected[64:-64] = view(host).reshape(-1)
        assert_same(whole, expected)
    return dv.explain(dst, src)
