"""Runs code on the driver double, in a process of its own."""

import textwrap

from raw_cuda import DOUBLE_FOLDER
from support import HELPERS, run_python

CHECK_CPU = "assert dv.to_device([1, 2], device='cpu')[::-1].get().tolist() == [2, 1]"


def on_double(code, folder=DOUBLE_FOLDER, **settings):
    """Runs `code` on the double. It can use `RawCuda`, and `cause` to get an error's message."""
    setup = """
        from raw_cuda import RawCuda
        from support import VIEWS, assert_same, noise, ramp
        def cause(error_type, work):
            try:
                work()
            except error_type as error:
                return str(error)
            raise AssertionError("nothing was raised")
    """
    env = {f"CUDA_DOUBLE_{name}": str(value) for name, value in settings.items()}
    env["LD_LIBRARY_PATH"] = str(folder)
    paths = f"sys.path.append({str(HELPERS)!r})"
    return run_python("\n".join([paths, *map(textwrap.dedent, [setup, code]), CHECK_CPU]), env=env)
