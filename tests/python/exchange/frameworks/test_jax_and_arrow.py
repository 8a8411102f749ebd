"""Libraries whose arrays are immutable."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest

import devferry as dv
from framework_samples import READERS, WRITERS, saved_and_loaded
from support import DlpackOnly, assert_same, ramp, run_python

jax.config.update("jax_platforms", "cpu")

IMMUTABLE = {"jax": lambda: jnp.arange(4.0), "arrow": lambda: pa.array(ramp(4, dtype="f4"))}
each_library = pytest.mark.parametrize("make", IMMUTABLE.values(), ids=IMMUTABLE)


@each_library
@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_every_way_in_reads(make, read, device):
    assert_same(read(make(), device), ramp(4, dtype="f4"))


@each_library
@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_no_way_in_writes(make, write):
    array = make()
    with pytest.raises(ValueError, match="read-only"):
        write(array, dv.zeros(4, "f4", device="cpu"))
    assert array.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize(
    "share",
    [
        dv.view,
        dv.from_dlpack,
        lambda x: dv.view(dv.Buffer(x)),
        lambda x: dv.view(DlpackOnly(x)),
        lambda x: dv.from_dlpack(x.__dlpack__()),
    ],
)
def test_a_view_of_a_jax_array_is_read_only(dtype, share):
    array = jnp.ones(4, dtype)
    view = share(array)
    assert view.buffer.ptr == array.unsafe_buffer_pointer()
    with pytest.raises(ValueError, match="read-only"):
        view.fill(7)
    assert array.tolist() == [1] * 4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.filterwarnings("ignore:Some donated")
def test_a_view_outlives_deletion_and_donation(dtype):
    deleted, donated = jnp.ones(4096, dtype), jnp.ones(4096, dtype)
    views = dv.view(deleted), dv.view(donated)
    deleted.delete()
    jax.jit(lambda x: x + 1, donate_argnums=0)(donated).block_until_ready()
    gc.collect()
    _kept = [jnp.zeros(4096, dtype).block_until_ready() for _ in range(8)]
    for view in views:
        assert_same(view, np.ones(4096, jnp.dtype(dtype)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_result_that_is_still_being_computed_is_waited_for(dtype):
    matrix = jnp.eye(512, dtype=dtype)
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 8, lambda _, y: y @ x, x) + 1)
    expected = np.asarray(slow(matrix))
    assert_same(dv.to_device(slow(matrix), device="cpu"), expected)


def test_what_cannot_be_read_is_named(tmp_path):
    deleted = jnp.ones(4)
    deleted.delete()
    with pytest.raises((TypeError, ValueError), match=r"'state\.0'"):
        dv.save(tmp_path / "state", {"state": [deleted]})
    for use in (dv.view, dv.to_device, dv.from_dlpack, dv.pack):
        with pytest.raises(ValueError, match="deleted"):
            use(deleted)
    traced = jax.jit(lambda x: dv.to_device(x).get())
    with pytest.raises(TypeError, match="traced array"):
        traced(jnp.ones(4))


@pytest.mark.parametrize("array", [jnp.array([1, -2], "int4"), pa.array([True, False])], ids=str)
def test_packed_bits_are_copied_but_not_viewed(array, device):
    expected = np.asarray(array)
    out = dv.zeros(2, expected.dtype, device=device)
    dv.copy(out, array)
    for result in (out, dv.to_device(array, device=device), saved_and_loaded([array])[0]):
        assert_same(result, expected)
    with pytest.raises(Exception, match=r"(?i)DLPack"):
        dv.view(array)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x,
        lambda x: [x],
        pa.chunked_array,
        lambda x: pa.table({"x": x}),
        lambda x: pa.DictionaryArray.from_arrays([0, 1], x),
    ],
)
def test_arrows_nulls_are_refused(wrap):
    with pytest.raises(TypeError, match="nulls"):
        dv.to_device(wrap(pa.array([1, None])))
    assert dv.to_device(wrap(pa.array([1, 2]))).get().ravel().tolist() == [1, 2]


def test_a_table_is_not_saved_as_one_matrix(tmp_path):
    with pytest.raises(TypeError, match="'rows': a table"):
        dv.save(tmp_path / "state", {"rows": pa.table({"a": [2**60 + 1], "b": [0.5]})})


def test_a_sharded_array_is_gathered():
    code = """
        import jax
        mesh = jax.sharding.Mesh(jax.devices("cpu"), "x")
        sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
        array = jax.device_put(np.arange(4), sharding)
        print(len(array.devices()), dv.to_device(array).get(), dv.pack(array).unpack())
    """
    env = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    assert run_python(code, env=env) == "2 [0 1 2 3] [0 1 2 3]"
