"""A caller's mistake raises the usual exception, writes nothing and never crashes."""

import numpy as np
import pytest

import devferry as dv
from support import assert_same, ramp, run_python

HUGE = 1 << 62
TOO_BIG = (ValueError, OverflowError)

# Statements, run where `a` is a (3, 4) int32 array, `b` its 48-byte buffer, `d` their device and
# `host` a NumPy array like `a`.
MISTAKES = {
    ValueError: [
        "dv.Buffer(-1, device=d)",
        "dv.Buffer(8, alignment=3, device=d)",
        "dv.Buffer(8, alignment=4095, device=d)",
        "dv.Buffer(host[:, ::2])",
        "dv.Buffer(a[:, ::2])",
        "dv.Buffer.to_device(host[:, ::2], device=d)",
        "dv.Buffer.from_pointer(4096, -1, device=d)",
        "b.fill(256)",
        "b.fill(-1)",
        "b.copy_from_host(bytes(49))",
        "b.copy_from_host(host[:, ::2])",
        "b.copy_from_device(a[:, ::2])",
        "dv.Device('cpu:x')",
        "dv.Device('opencl:-1')",
        "dv.Pool(d, limit=-1)",
        "dv.Pool(d, kind='pinned')",
        "dv.Pool(d)(-1)",
        "dv.empty(-1, 'u1', device=d)",
        "dv.empty((0, -1), 'u1', device=d)",
        "dv.empty((1,) * 65, 'u1', device=d)",
        "dv.empty((HUGE, HUGE), 'u1', device=d)",
        "dv.empty(HUGE, 'f8', device=d)",
        "dv.empty(3, 'u1', allocator=lambda n: bytearray(n - 1))",
        "dv.empty(3, 'u1', allocator=bytes)",
        "dv.empty(3, 'u1', allocator=lambda n: host[:, ::2])",
        "dv.Array(3, 'u1', order='X', device=d)",
        "dv.Array(13, 'i4', buffer=b)",
        "dv.Array(12, 'i4', buffer=b, offset=1)",
        "dv.Array(1, 'i4', buffer=b, offset=-1)",
        "dv.Array((), 'i4', buffer=b, offset=45)",
        "dv.Array(2, 'i4', buffer=b, strides=(45,))",
        "dv.Array(2, 'i4', buffer=b, offset=3, strides=(-4,))",
        "dv.Array((2, 2), 'i4', buffer=b, strides=(4,))",
        "dv.Array(5, 'i4', buffer=b, strides=(HUGE,))",
        "dv.Array((2, 2), 'i4', buffer=b, strides=(HUGE, HUGE))",
        "dv.Array(2, 'i4', buffer=b, strides=(-2 * HUGE,))",
        "dv.Array(1, 'i4', buffer=b, offset=2 * HUGE - 1)",
        "dv.Array((HUGE, 4), 'i4', buffer=b, strides=(0, 0))",
        "dv.to_device([[1], [2, 3]], device=d)",
        "a[::0]",
        "a.reshape(5)",
        "a.reshape(-1, -1)",
        "a.reshape(-1, 0)",
        "a.reshape(-2, -6)",
        "a.reshape(HUGE + 3, 4)",
        "a.transpose(0)",
        "a.transpose(0, 0)",
        "a.view('S3')",
        "a.T.view('u1')",
        "a.item()",
        "a.copy('X')",
        "a.set(ramp(4, 3))",
        "a.set(ramp(12))",
        "a.set([1, 2, 3, 'x'])",
        "a[0] = ramp(2, 4)",
        "a.get(host.reshape(4, 3))",
        "a[0].get(host)",
        "a.get(np.broadcast_to(host, (3, 4)))",
        "dv.copy(a, ramp(12))",
        "dv.copy(a, ramp(2, 3, 4))",
        "dv.copy(a, ramp(0, 4))",
        "dv.copy(host, a.T)",
        "dv.copy(bytes(48), b)",
        "dv.explain(a, ramp(12))",
    ],
    TypeError: [
        "dv.Buffer(1.5, device=d)",
        "dv.Buffer('8')",
        "dv.Buffer(None)",
        "dv.Buffer([1, 2])",
        "dv.Buffer(8, alignment=2.0, device=d)",
        "dv.Buffer(8, device=0.5)",
        "dv.Buffer(8, queue='cpu')",
        "dv.Buffer(8, allocator=3)",
        "dv.Buffer(8, allocator=lambda n: None)",
        "dv.Buffer(8, kind=1)",
        "dv.Buffer(8, devise=d)",
        "dv.Buffer(np.array([None]))",
        "dv.Buffer.to_device('text', device=d)",
        "dv.Buffer.to_device(np.array([None]), device=d)",
        "b.copy_to_host(np.array([None] * 6))",
        "b.fill(1.5)",
        "b.copy_from_host(None)",
        "b.copy_from_device([1])",
        "dv.Device(None)",
        "dv.Queue(d).wait(None)",
        "dv.set_default(devise=d)",
        "dv.empty(1.5, 'u1', device=d)",
        "dv.empty((2, None), 'u1', device=d)",
        "dv.empty(2, 'no-such-type', device=d)",
        "dv.empty(2, object, device=d)",
        "dv.empty(2, [('a', 'i4'), ('b', object)], device=d)",
        "dv.empty(2, np.dtypes.StringDType(), device=d)",
        "dv.to_device([None], device=d)",
        "dv.view([1, 2])",
        "dv.view(None)",
        "dv.view(np.array([None]))",
        "dv.view(memoryview(np.array([None])))",
        "dv.from_dlpack(b'bytes')",
        "a.view(object)",
        "a.get(host.view('f4'))",
        "a.get([0] * 12)",
        "a.set(a.view('f4'))",
        "a.set(1, queue=d)",
        "a.fill(None)",
        "dv.copy(a, host.view('u4'))",
        "dv.copy(host.view('f4'), a)",
        "dv.copy(a.view('M8[s]'), host.view('M8[ms]'))",
        "dv.copy(a.view('S4'), host.view('V4'))",
        "dv.copy(a.view('i2,i2'), host.view('i2,f2'))",
        "dv.copy(a, [1, 2, 3, 4])",
        "dv.copy(None, a)",
        "dv.explain(a, host.view('u4'))",
    ],
    IndexError: [
        "a[3]",
        "a[-4]",
        "a[0, 4] = 1",
        "a[0, 0, 0]",
        "a[..., ...]",
        "a[1 << 70]",
        "a[1.0]",
        "a[True]",
        "a[[0, 1]]",
        "a[np.array([0, 1])]",
        "a[host > 0] = 1",
        "a['field']",
        "a[(None,) * 63]",
    ],
    TOO_BIG: [
        "dv.Buffer(-(1 << 70), device=d)",
        "dv.empty(1 << 70, 'u1', device=d)",
        "dv.Array(1, 'u1', buffer=b, offset=1 << 70)",
        "dv.Buffer.from_pointer(-1, 1, device=d)",
        "a.fill(1 << 40)",
    ],
    (ValueError, IndexError): ["a.transpose(0, 2)", "a.view('i2,i2')['missing']"],
    dv.DeviceError: ["dv.Device('tpu')", "dv.Device('')", "a.copy(device='cpu:1')"],
    dv.OutOfMemoryError: [
        "dv.zeros(1 << 50, 'u1', device=d)",
        "dv.Pool(d)(2 * HUGE - 1)",
        "dv.Buffer(8, alignment=HUGE, device=d)",
        "dv.Array(1 << 50, 'u1', buffer=b, strides=(0,)).copy()",
    ],
}
CASES = [
    pytest.param(statement, error, id=statement)
    for error, statements in MISTAKES.items()
    for statement in statements
]


@pytest.mark.parametrize(("statement", "error"), CASES)
def test_mistake_raises_and_writes_nothing(device, statement, error):
    array, host = dv.to_device(ramp(3, 4), device=device), -ramp(3, 4)
    names = {"a": array, "b": array.buffer, "d": device, "host": host}
    with pytest.raises(error, match=r"\S+ \S+ \S+") as caught:
        exec(statement, {"dv": dv, "np": np, "ramp": ramp, "HUGE": HUGE, **names})
    assert "incompatible function arguments" not in str(caught.value)
    assert_same(array, ramp(3, 4))
    assert_same(host, -ramp(3, 4))


def test_error_classes():
    for error in (dv.DeviceError, dv.CompileError, dv.FormatError, dv.OutOfMemoryError):
        assert issubclass(error, dv.Error)
    assert issubclass(dv.Error, Exception)
    assert issubclass(dv.OutOfMemoryError, MemoryError)
    assert issubclass(dv.PlacementWarning, Warning)


def test_messages_name_the_operation_and_the_values(device):
    array = dv.zeros((3, 4), "i4", device=device)
    with pytest.raises(ValueError, match=r"\(3, 4\)") as shapes:
        dv.copy(array, ramp(5, 6))
    with pytest.raises(TypeError, match="copy") as dtypes:
        dv.copy(array, ramp(3, 4, dtype="f8"))
    assert "(5, 6)" in str(shapes.value)
    assert all(name in str(dtypes.value) for name in ("int32", "float64"))


def test_mistake_with_a_queue_raises_at_once_and_leaves_it_usable(device, queue):
    array = dv.zeros(4, "i4", device=device)
    with pytest.raises(ValueError, match="5"):
        dv.copy(array, ramp(5), queue=queue)
    dv.copy(array, ramp(4), queue=queue)
    queue.synchronize()
    assert_same(array, ramp(4))


def test_allocators_exception_reaches_the_caller():
    def refuse(nbytes):
        raise KeyError(nbytes)

    with pytest.raises(KeyError, match="12"):
        dv.zeros(3, "i4", allocator=refuse)


def test_extreme_but_valid_layouts(device):
    buffer = dv.Buffer.to_device(b"abcd", device=device)
    assert dv.Array((1, 4), "u1", buffer=buffer, strides=(HUGE, 1)).tobytes() == b"abcd"
    assert dv.Array(HUGE, "u1", buffer=buffer, strides=(0,))[-2:].tobytes() == b"aa"
    assert dv.Array((HUGE, 0), "u1", buffer=buffer).copy().tobytes() == b""
    assert dv.view(buffer)[-(1 << 70) : 1 << 70 : 1 << 70].tobytes() == b"a"
    assert dv.view(buffer)[:: -(1 << 63)].tobytes() == b"d"


def test_objects_that_were_never_initialized_do_not_crash():
    printed = run_python(
        """
        import copy, warnings
        warnings.simplefilter("ignore")
        uses = [repr, memoryview, pickle.dumps, copy.copy, dv.view, dv.Buffer, dv.Queue]
        for cls in (dv.Array, dv.Buffer, dv.Device, dv.Event, dv.Pool, dv.Queue):
            for use in uses + [lambda x, n=n: getattr(x, n)() for n in dir(cls) if n[0] != "_"]:
                try:
                    use(cls.__new__(cls))
                except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
                    pass
        print("alive")
        """
    )
    assert printed == "alive"


def test_initializing_twice_leaves_exports_valid():
    printed = run_python(
        """
        import contextlib, warnings
        warnings.simplefilter("ignore")
        array = dv.to_device(np.ones(1 << 22, "u1"), device="cpu")
        exports = np.asarray(array), np.frombuffer(array.buffer, "u1")
        with contextlib.suppress(TypeError, RuntimeError):
            array.buffer.__init__(8)
        with contextlib.suppress(TypeError, RuntimeError):
            array.__init__(8, "u1")
        print(all(each.all() for each in exports))
        """
    )
    assert printed == "True"
