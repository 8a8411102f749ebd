"""What differs on an OpenCL GPU with memory of its own, as which `opencl:1` is driven."""

import numpy as np
import pytest

import devferry as dv
from support import run_python


@pytest.mark.parametrize(("spec", "uses_them"), [("opencl:0", True), ("opencl:1", False)])
def test_no_user_event_holds_a_discrete_gpus_queue(spec, uses_them):
    """Releasing any object while one is pending is undefined, and may wait for it for ever."""
    code = """
        import ctypes
        import pyopencl as cl
        import pyopencl.array

        hooks, host = ctypes.CDLL(dv._core.__file__), np.arange(900).reshape(30, 30)
        ours, on_cpu = dv.Queue(sys.argv[1]), dv.Queue("cpu")
        hooks.devferry_hook_driver(b"opencl")
        pocl = next(each for each in cl.get_platforms() if "Portable" in each.name)
        queue = cl.CommandQueue(cl.Context([pocl.get_devices()[int(sys.argv[1][-1])]]))
        theirs = cl.array.zeros(queue, (30, 30), host.dtype)

        array = dv.to_device(dv.to_device(host, queue=on_cpu)[::-1], queue=ours)
        dv.copy(theirs, array.T, queue=on_cpu)
        out = dv.view(theirs)[::-1].get(queue=queue)
        queue.finish()
        assert (out == host[::-1].T[::-1]).all()
        print(hooks.devferry_user_events() > 0)
    """
    assert run_python(code, spec) == str(uses_them)


@pytest.mark.parametrize(("width", "route"), [(64, "staged"), (1023, "staged"), (1024, "pitched")])
def test_only_wide_rows_cross_the_bus_as_rectangles(width, route):
    array = dv.empty((1000, 2048), "u1", device="opencl:1")
    assert f"route: {route}" in dv.explain(np.empty((1000, width), "u1"), array[:, :width])
