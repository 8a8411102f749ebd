"""Fails each driver call of some everyday work in turn: `python driver_faults.py DEVICE FOLDER`.

It needs its own process, because the hooks in tests/support/driver_faults.cpp stay installed.
"""

import contextlib
import ctypes
import gc
import itertools
import pickle
import sys
from pathlib import Path

import numpy as np

import devferry as dv
from devferry import lang
from support import assert_same, ramp

HOOKS = ctypes.CDLL(dv._core.__file__)
HOOKS.devferry_stop_failing.restype = ctypes.c_char_p
HOOKS.devferry_live_driver_objects.restype = ctypes.c_int64

SHAPE = (24, 24)
NEW, OLD = ramp(*SHAPE), np.full(SHAPE, -1, "i4")
# Reading after a failure may raise, so this records which checks of values did run.
CHECKED = set()


@dv.jit("void(int32[:, :], int32[:, :])")
def assign(dst, src):
    row, column = lang.grid(2)
    dst[row, column] = src[row, column]


def by_kernel(dst, src, queue, kernel=assign):
    kernel[(6, 6), (4, 4), queue](dst, src)


def through_host(dst, src, queue):
    host = np.empty(SHAPE, "i4")
    dv.copy(host.T, src.T, queue=queue)
    dv.copy(dst, host, queue=queue)


def in_strides(dst, src, queue):
    for part in (np.s_[:, :1], np.s_[:, 1:]):
        dst[part].set(src[part].get(queue=queue), queue=queue)


def with_overlap(dst, src, queue):
    turned = src.T.copy(order="C", queue=queue)
    dv.copy(turned, turned.T, queue=queue)
    dv.copy(dst, turned, queue=queue)


def field_by_field(dst, src, queue):
    """Padded records are copied per field. One field's success must not hide another's failure."""
    records = np.dtype({"names": ["a", "b"], "formats": ["i4", "i4"], "offsets": [0, 8]})
    middle = dv.to_device(OLD - 1, device=src.device)
    try:
        dv.copy(middle[:, 1::3], src[:, 1::3])
        dv.copy(middle.view(records), src.view(records), queue=queue)
        if queue:
            queue.synchronize()
    except dv.Error:
        with contextlib.suppress(dv.DeviceError):
            values = middle.get()
            assert (values[:, 0] == NEW[:, 0]).all() == (values[:, 2] == NEW[:, 2]).all()
            CHECKED.add("fields")
        raise
    dv.copy(dst, middle, queue=queue)


def through_each_kind(dst, src, queue):
    for kind in src.device.kinds:
        src = src.copy(kind=kind, queue=queue)
    dv.copy(dst, src, queue=queue)


def through_a_pool(dst, src, queue):
    middle = dv.zeros(SHAPE, "i4", allocator=dv.Pool(src.device), queue=queue)
    dv.copy(middle, src, queue=queue)
    dv.copy(dst, middle, queue=queue)


def across_queues(dst, src, queue):
    first, middle = dv.Queue(src.device), dv.empty(SHAPE, "i4", device="cpu")
    dv.copy(middle, src, queue=first)
    dv.copy(dst, middle, queue=queue)


def through_a_file(dst, src, queue):
    path = Path(sys.argv[2], "state.safetensors")
    dv.save(path, {"a": NEW}, durable=False)
    try:
        dv.save(path, {"a": src.T.T}, durable=False)
    except dv.Error:
        try:
            assert_same(dv.load(path, device="cpu")["a"], NEW)
        except dv.Error as error:  # `attempt` would take this for the injected failure.
            raise AssertionError("the failed save damaged the old file") from error
        assert [entry.name for entry in path.parent.iterdir()] == [path.name]
        raise
    dv.copy(dst, dv.load(path, device=src.device)["a"], queue=queue)


# Each leaves the values of `src` in `dst`.
WORK = {
    "on the device": lambda dst, src, queue: dv.copy(dst, src, queue=queue),
    "host": through_host,
    "strides": in_strides,
    "overlap": with_overlap,
    "records": field_by_field,
    "kinds": through_each_kind,
    "pool": through_a_pool,
    "queues": across_queues,
    "pickle": lambda dst, src, queue: dst.set(pickle.loads(pickle.dumps(src)), queue=queue),
    "pack": lambda dst, src, queue: dst.set(dv.pack(src).unpack(), queue=queue),
    "file": through_a_file,
    "launch": by_kernel,
    "launch from the host": lambda dst, src, queue: by_kernel(dst, NEW, queue),
}


def attempt(work, device, queued, spare):
    """Runs `work`, and makes the driver call after the first `spare` calls fail.

    Returns the name of that call, or None if `work` did not reach it.
    """
    src, dst = dv.to_device(NEW, device=device), dv.to_device(OLD, device=device)
    queue, raised = dv.Queue(device) if queued else None, False
    HOOKS.devferry_fail_after(ctypes.c_int64(spare))
    for step in (lambda: work(dst, src, queue), lambda: queue and queue.synchronize()):
        try:
            step()
        except dv.Error as error:
            assert len(str(error).split()) > 2
            raised = True
    failed = HOOKS.devferry_stop_failing()
    assert failed or not raised
    try:
        assert_same(src, NEW)
        if raised:
            # Reading memory that a failed write touched raises. Any other element holds either its
            # old value or its new one.
            with contextlib.suppress(dv.DeviceError):
                values = dst.get()
                assert ((values == NEW) | (values == OLD)).all()
                CHECKED.add("destination")
            dst.set(OLD)
            work(dst, src, None)
        assert_same(dst, NEW)
    except BaseException:
        print(f"after a failure of {failed}, call {spare}", file=sys.stderr)
        raise
    return failed


def live_objects(work, device, queued):
    """Counts driver objects, without the memory and streams that the device keeps for reuse."""
    attempt(work, device, queued, -1)
    gc.collect()
    device.trim()
    return HOOKS.devferry_live_driver_objects()


def sweep(name, work, device, queued):
    print(name, "queued" if queued else "blocking", file=sys.stderr)
    for each in WORK.values():
        attempt(each, device, queued, -1)
    before, failed = live_objects(work, device, queued), set()
    for spare in itertools.count():
        if (call := attempt(work, device, queued, spare)) is None:
            break
        failed.add(call.decode())
    for each in WORK.values():
        attempt(each, device, queued, -1)
    assert live_objects(work, device, queued) <= before, "driver objects have leaked"
    return failed


def main():
    device = dv.Device(sys.argv[1])
    HOOKS.devferry_hook_driver(device.backend.encode())
    failed = set()
    for (name, work), queued in itertools.product(WORK.items(), (False, True)):
        failed |= sweep(name, work, device, queued)
    if device.backend != "sycl":  # sycl would compile the kernel from source each time.
        stored = pickle.dumps(assign)
        failed |= sweep(
            "load a kernel", lambda *each: by_kernel(*each, pickle.loads(stored)), device, False
        )
    assert sorted(CHECKED) == ["destination", "fields"], CHECKED
    print(*sorted(failed))


if __name__ == "__main__":
    main()
