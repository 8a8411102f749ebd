"""Arguments, sizes, queues and bounds checks of a launch, and hand-written kernels."""

import contextlib
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import devferry as dv
from devferry import lang as cuda
from kernel_samples import add, portable_scale
from support import assert_same, elsewhere, is_freed, ramp, stall


@dv.jit("void(int32[:], int32[:], int32)")
def running_sum(out, a, shift):
    """One thread does all the work in order, so the result shows whether `out` and `a` alias."""
    for i in range(len(out)):
        out[i] = a[i] + shift


def run_in_order(out, a, shift):
    for i in range(len(out)):
        out[i] = a[i] + shift


def test_every_kind_of_memory_and_strided_views(place):
    whole = dv.to_device(ramp(4, 6), **place)
    expected = ramp(4, 6)
    running_sum[1, 1](whole[::-1, 1], whole[2, 1:5], 100)
    run_in_order(expected[::-1, 1], expected[2, 1:5], 100)
    assert_same(whole, expected)


def unaligned(values):
    array = np.ndarray(values.shape, values.dtype, bytearray(values.nbytes + 1), offset=1)
    array[...] = values
    return array


@pytest.mark.parametrize(
    "prepare", [np.copy, unaligned, lambda a: a.astype(">i4")], ids=["plain", "odd", "swapped"]
)
@pytest.mark.parametrize(
    "views",
    [
        lambda a: (a[1:], a[:-1]),
        lambda a: (a, a),
        lambda a: (a[::2], a[1::2]),
        lambda a: (a[::-1], a),
        lambda a: (a[2:7], np.broadcast_to(a[3:4], 5)),
        lambda a: (a[:5], np.broadcast_to(a[7:8], 5)),
        lambda a: (a[3:3], a[:0]),
    ],
    ids=["shifted", "same", "apart", "reversed", "repeated inside", "repeated outside", "empty"],
)
def test_numpy_arguments_come_back_with_their_aliasing(device, prepare, views):
    actual, expected = prepare(ramp(10)), prepare(ramp(10))
    with dv.using(device=device):
        running_sum[1, 1](*views(actual), 100)
    run_in_order(*views(expected), 100)
    assert_same(actual, expected)


def test_fields_of_packed_records(device):
    host = np.zeros(4, [("tag", "u1"), ("x", "i4"), ("y", "i4")])
    host["tag"], host["x"] = 7, ramp(4)
    records = dv.to_device(host, device=device)
    running_sum[1, 1](records["y"], records["x"], -1)
    host["y"] = host["x"] - 1
    assert_same(records, host)


def test_overlap_that_no_copy_can_keep_is_refused():
    memory = bytearray(32)
    first, second = (np.ndarray(4, "i4", memory, offset) for offset in (0, 2))
    with pytest.raises(ValueError, match="arguments 1 and 2 share memory"):
        running_sum[1, 1](first, second, 1)
    assert not any(memory)


def test_launches_are_ordered_across_queues(device, queue):
    a, b, c = (dv.zeros(5, "i4", device=device) for _ in range(3))
    second, result = dv.Queue(device), np.zeros(5, "i4")
    stall(queue)
    a.set(ramp(5), queue=queue)
    running_sum[1, 1, second](b, a, 10)
    running_sum[1, 1, queue](c, b, 100)
    a.set(np.zeros(5, "i4"), queue=second)
    running_sum[1, 1, second](result, c, 1000)
    assert_same(c, ramp(5) + 110)
    second.synchronize()
    assert_same(result, ramp(5) + 1110)


def test_runs_of_launches_on_random_queues_equal_program_order(device):
    rng = np.random.default_rng(0)
    queues = [dv.Queue(device), dv.Queue(device), None]
    expected = [ramp(3) * n for n in range(12)]
    arrays = [dv.to_device(each, device=device) for each in expected]
    for _ in range(30):
        queue = queues[rng.integers(3)]
        for out, source in rng.integers(rng.choice([2, 12]), size=(rng.integers(1, 12), 2)):
            running_sum[1, 1, queue](arrays[out], arrays[source], 1)
            expected[out] = expected[source] + 1
    for array, values in zip(arrays, expected, strict=True):
        assert_same(array, values)


def test_a_queue_keeps_the_kernel_and_its_arguments(device, queue):
    matrix = dv.to_device(np.ones((2, 3), "f4"), device=device)
    stall(queue)
    portable_scale()[1, (4, 2), queue](matrix, np.array([2, 3], "f4"), 1)
    assert matrix.get().tolist() == [[1, 1, 1], [2, 2, 2]]


def test_a_configured_kernel_keeps_its_queue_and_takes_new_arguments(device):
    queue, a = dv.Queue(device), dv.zeros(4, "i4", device=device)
    launch = running_sum[1, 1, queue]
    stall(queue)
    del queue
    for part, shift in ((a[:2], 1), (a[:2], 1), (a[2:], 1), (a[::3], 5), (a[::3], 1)):
        launch(part, part, shift)
    del launch
    assert a.get().tolist() == [8, 2, 1, 7]


def test_cycles_through_kernels_are_collected(device, queue):
    class Host(np.ndarray):
        pass

    host, kernel = ramp(3).view(Host), dv.jit(running_sum)
    ufunc = dv.vectorize("i4(i4)")("def same(x): return x")
    host.cycle = kernel.cycle = ufunc.cycle = host, kernel, kernel[1, 1, queue], ufunc
    kernel[1, 1, queue](host, host, 1)
    ufunc(host, out=host, queue=queue)
    queue.synchronize()
    references = [weakref.ref(each) for each in host.cycle]
    del host, kernel, ufunc
    assert all(map(is_freed, references))


def test_threads_share_a_kernel(device):
    def work(shift):
        out = dv.zeros(50, "i4", device=device)
        for _ in range(10):
            running_sum[1, 1](out, out, shift)
        return out.get().tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [[10 * shift] * 50 for shift in range(8)]


def test_forall_covers_every_element_and_takes_zero(device, queue):
    out, a = dv.zeros(1000, "i4", device=device), ramp(1000)
    add.forall(0)(out, a, a)
    assert not out.get().any()
    add.forall(1000, queue=queue)(out, a, a)
    assert_same(out, 2 * a)


def test_numbers_keep_their_types_or_take_the_declared_ones(device):
    source = """
        def store(out, a, b, c, d, e):
            out[0], out[1], out[2], out[3], out[4] = a + a, b, c / 3, d, e
    """
    out = dv.zeros(5, "c16", device=device)
    dv.jit(source)[1, 1](out, np.uint8(200), 2**63, np.float32(1), True, 1 - 2j)
    assert out.get().tolist() == [144, 2**63, np.float32(1) / 3, 1, 1 - 2j]
    dv.jit("void(c16[:], i2, u8, f8, f4, c8)")(source)[1, 1](out, np.uint8(200), 7, 1, True, 0.5)
    assert out.get().tolist() == [400, 7, 1 / 3, 1, 0.5]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda a: (a, a), TypeError, r"called as void\(int32\[::1\], int32\[::1\]\)"),
        (lambda a: (a, a.view("f4"), 1), TypeError, r"const int32\[:\].*float32\[::1\]"),
        (lambda a: (a, a.reshape(2, 2), 1), TypeError, r"int32\[:, ::1\]"),
        (lambda a: (a, a, 1.5), TypeError, "float64"),
        (lambda a: (a, 1, 1), TypeError, "int64"),
        (lambda a: (a, [1, 2], 1), TypeError, "argument 2 must be a number or an array, not list"),
        (lambda a: (a, a, None), TypeError, "argument 3"),
        (lambda a: (a, a, np.float16(1)), TypeError, "float16"),
        (lambda a: (a, a, 2**31), ValueError, "argument 3.*out of range for int32"),
        (lambda a: (a, a, 2**64), ValueError, "64 bits"),
        (lambda a: (np.frombuffer(bytes(16), "i4"), a, 1), ValueError, "argument 1.*read-only"),
        (lambda a: (a, a.copy(device=elsewhere(a.device)), 1), ValueError, "argument 2 .* is on"),
    ],
)
def test_wrong_arguments_raise_before_the_launch(device, arguments, error, message):
    a = dv.to_device(ramp(4), device=device)
    with pytest.raises(error, match=message):
        running_sum[1, 1](*arguments(a))
    assert_same(a, ramp(4))


@pytest.mark.parametrize(
    ("sizes", "error"),
    [
        *((sizes, ValueError) for sizes in [(0, 1), (1, -1), ((), 1), ((1, 1, 1, 1), 1), 4]),
        *((sizes, ValueError) for sizes in [(2**31, 1), (1, 2**20), (1, (256, 256)), (2**70, 1)]),
        *((sizes, TypeError) for sizes in [(1.0, 1), (1, None), (1, 1, "queue")]),
    ],
    ids=str,
)
def test_wrong_sizes_raise_before_the_launch(device, sizes, error):
    a = dv.to_device(ramp(4), device=device)
    with pytest.raises(error, match=r"grid|block|queue"):
        running_sum[sizes](a, a, 1)
    assert_same(a, ramp(4))


def test_the_queue_must_be_where_the_arrays_are(device):
    a = dv.zeros(4, "i4", device=device)
    with pytest.raises(ValueError, match="the queue is on"):
        running_sum[1, 1, dv.Queue(elsewhere(device))](a, a, 1)


@dv.jit(device=True)
def fetch(matrix, row, column):
    return matrix[row][column]


@dv.jit(boundscheck=True)
def checked(out, matrix, row, column, scan):
    out[cuda.grid(1)] = fetch(matrix, row, column)
    while scan and matrix[0, scan] != -1:
        scan += 1


@pytest.mark.parametrize(
    ("threads", "indices", "message"),
    [
        (2, (2, 0, 0), "index 2 is out of bounds for axis 0 with size 2"),
        (2, (0, -4, 0), "index -4 is out of bounds for axis 0 with size 3"),
        (2, (2**62, 0, 0), f"index {2**62} is"),
        (2, (0, 0, 1), "index 3 is out of bounds for axis 1 with size 3"),
        (3, (0, 0, 0), r"'checked', line \d+: index 2 is"),
    ],
)
def test_boundscheck_raises_index_error(device, queue, threads, indices, message):
    whole, matrix = dv.zeros(4, "i4", device=device), dv.to_device(ramp(2, 3) + 1, device=device)
    with pytest.raises(IndexError, match=message):
        checked[threads, 1](whole[:2], matrix, *indices)
    checked[threads, 1, queue](whole[:2], matrix, *indices)
    with pytest.raises(IndexError, match=message):
        queue.synchronize()
    checked[2, 1](whole[:2], matrix, -2, -1, 0)
    assert whole.get().tolist() == [3, 3, 0, 0]


def test_the_results_of_a_failed_queued_launch_cannot_be_read(device, queue, tmp_path):
    whole, matrix = dv.zeros(4, "i4", device=device), dv.to_device(ramp(2, 3), device=device)
    out = whole[:2]
    checked[2, 1, queue](out, matrix, 2, 0, 0)
    for reports in (pytest.raises(IndexError, match="index 2 is"), contextlib.nullcontext()):
        for read in (out.get, out.copy, lambda: dv.save(tmp_path / "state", out)):
            with pytest.raises(dv.DeviceError, match="index 2 is out of bounds"):
                read()
        with reports:  # The queue reports a failure once.
            queue.synchronize()
    assert list(tmp_path.iterdir()) == []
    assert_same(matrix, ramp(2, 3))
    out.fill(5)
    assert whole.get().tolist() == [5, 5, 0, 0]


def test_a_loop_of_failed_launches_can_be_repeated(device, queue):
    out, matrix = dv.zeros(2, "i4", device=device), dv.to_device(ramp(2, 3), device=device)
    for _ in range(3):
        checked[2, 1, queue](out, matrix, 2, 0, 0)
    with pytest.raises(IndexError):
        queue.synchronize()
    checked[2, 1, queue](out, matrix, 1, 1, 0)
    assert out.get().tolist() == [4, 4]


@dv.jit
def accumulate(windows):
    for i in range(windows.shape[0]):
        windows[i, 1] += windows[i, 0]


def test_a_sliding_window_on_the_host_keeps_its_shared_elements(device):
    values = np.ones(5, "i4")
    windows = np.lib.stride_tricks.sliding_window_view(values, 2, writeable=True)
    with dv.using(device=device):
        accumulate[1, 1](windows)
    assert values.tolist() == [1, 2, 3, 4, 5]


def test_portable_source_takes_any_view(device):
    whole, factors = dv.to_device(ramp(4, 6, dtype="f4"), device=device), ramp(9, dtype="f4")
    on_device, kernel = dv.to_device(factors, device=device), portable_scale()
    expected = ramp(4, 6, dtype="f4")
    for part in (slice(0, 3), slice(2, 5), slice(None, None, -3)):
        kernel[1, (4, 4)](whole[::-1, ::2].T, on_device[part], 2)
        expected[::-1, ::2] = expected[::-1, ::2] * factors[part] - 2
    assert_same(whole, expected)


NATIVE_SOURCES = {
    "opencl": "__kernel void twice(__global int* a) { a[get_global_id(0)] *= 2; }",
    "cuda": 'extern "C" __global__ void twice(int* a) { a[threadIdx.x] *= 2; }',
}


@pytest.mark.parametrize("language", NATIVE_SOURCES)
def test_native_source_runs_on_its_own_back_end_only(device, language):
    kernel = dv.Kernel(NATIVE_SOURCES[language], "twice", "void(int32*)", language=language)
    a = dv.to_device(ramp(6), device=device)
    if (device.backend, language) in {(language, language), ("sycl", "opencl")}:
        kernel[1, 4](a[1:5])
        assert a.get().tolist() == [0, 2, 4, 6, 8, 5]
    else:
        with pytest.raises(dv.CompileError, match=f"'{language}', which {device} cannot run"):
            kernel[1, 4](a[1:5])


def test_a_build_failure_shows_the_log(device):
    source = "DV_KERNEL void broken(int n) {\n  n = no_such_name;\n}"
    kernel = dv.Kernel(source, "broken", "void(int32)", language="portable")
    with dv.using(device=device), pytest.raises(dv.CompileError, match=r"(?s)broken.*no_such_name"):
        kernel[1, 1](1)
