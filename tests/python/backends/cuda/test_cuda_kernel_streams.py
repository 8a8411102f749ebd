"""Kernels that are configured with another library's stream."""

import weakref

import devferry as dv
from kernel_samples import add
from support import assert_same, is_freed, ramp


def test_a_stream_that_holds_its_own_launch_is_collected(cuda):
    class Stream:
        def __init__(self):
            self.handle = cuda.new_stream()
            self.launch = add[1, 4, self]

        def __cuda_stream__(self):
            return 0, self.handle

    stream, a = Stream(), dv.to_device(ramp(4), device="cuda:0")
    for _ in range(2):
        stream.launch(a, a, a)
    assert_same(a, 4 * ramp(4))
    reference = weakref.ref(stream)
    # The core releases an idle borrowed stream the next time that it borrows a stream.
    stream = Stream()
    assert is_freed(reference)
