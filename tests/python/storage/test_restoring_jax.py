"""JAX's arrays, keys and nodes, and the states of Flax and optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.core import FrozenDict
from flax.training.train_state import TrainState

import devferry as dv
from support import assert_same, ramp, run_python


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def assert_equal(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (type(one), jax.typeof(one)) == (type(other), jax.typeof(other))
        assert jnp.array_equal(one, other)


OPTIMIZER = optax.MultiSteps(optax.inject_hyperparams(optax.adamw)(1e-3), 2)


def train_state(fill):
    parameters = FrozenDict(
        dense={"kernel": jnp.full((2, 3), fill, jnp.bfloat16), "bias": jnp.ones(3)}
    )
    return TrainState.create(apply_fn=len, params=parameters, tx=OPTIMIZER)


@pytest.mark.parametrize("is_abstract", [False, True])
def test_a_train_state_comes_back_in_its_own_types(is_abstract, path):
    state = train_state(1)
    state = jax.jit(lambda state: state.replace(step=state.step + 3))(state)
    dv.save(path, state)
    template = jax.eval_shape(lambda: train_state(0)) if is_abstract else train_state(0)
    assert_equal(dv.load(path, like=template), state)
    with dv.open(path) as file:
        assert {"step", "params.dense.kernel"} < set(file)


def test_a_counter_that_was_still_a_number(path):
    dv.save(path, {"step": 5})
    assert dv.load(path, like={"step": jnp.int32(0)})["step"] == 5


@pytest.mark.parametrize("saved", [5_000_000_000, np.array(5_000_000_000)], ids=["int", "array"])
def test_integers_that_the_template_cannot_hold(saved, path):
    template = jax.eval_shape(lambda: {"tokens": 0})
    dv.save(path, {"tokens": saved})
    with pytest.raises(ValueError, match="'tokens' holds 5000000000"):
        dv.load(path, like=template)
    dv.save(path, {"tokens": np.array(saved // 5)})
    assert dv.load(path, like=template)["tokens"] == 1_000_000_000


def test_a_type_that_had_become_strong_stays_so(path):
    dv.save(path, [jnp.float32(2), jnp.asarray(2.0)])
    assert [one.weak_type for one in dv.load(path, like=[jnp.asarray(0.0)] * 2)] == [False, True]


def test_the_tied_variables_of_nnx_stay_one(path):
    def build(seed):
        model = nnx.Sequential(*(nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for _ in range(2)))
        model.layers[1].kernel = model.layers[0].kernel
        return model

    dv.save(path, build(1))
    first, second = dv.load(path, like=build(2)).layers
    assert (first.kernel is second.kernel, first.bias is second.bias) == (True, False)


def test_the_variables_of_nnx_add_nothing_to_names(path):
    def build(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    model = build(1)
    dv.save(path, nnx.state(model))
    with dv.open(path) as file:
        assert "layers.0.kernel" in file
    structure, template = nnx.split(nnx.eval_shape(lambda: build(2)))
    restored = nnx.merge(structure, dv.load(path, like=template))
    dv.save(path, model)
    expected = model(jnp.ones((9, 2)))
    for other in (restored, dv.load(path, like=build(3))):
        assert_equal(other(jnp.ones((9, 2))), expected)


def test_random_keys(path):
    keys = [jax.random.key(1), jax.random.split(jax.random.key(2, impl="rbg"), 3)]
    dv.save(path, keys)
    assert_same(dv.load(path)[1], np.asarray(jax.random.key_data(keys[1])))
    assert_equal(dv.load(path, like=jax.eval_shape(lambda: keys)), keys)
    assert_equal(dv.load(path, like=[None, None]), keys)
    other = jax.random.split(jax.random.key(2, impl="unsafe_rbg"), 3)
    with pytest.raises(TypeError, match="keys are for rbg, but the target's for unsafe_rbg"):
        dv.load(path, like=[keys[0], other])


@pytest.mark.parametrize("mmap", [False, True])
def test_framework_jax(mmap, path):
    wide, tied = ramp(2, 3, dtype="f8").T + 2**40, ramp(4)
    dv.save(path, {"wide": wide, "a": tied, "b": tied, "part": tied[::-2], "flag": np.ones(2, "?")})
    loaded = dv.load(path, framework="jax", mmap=mmap)
    assert all(isinstance(array, jax.Array) for array in loaded.values())
    assert_same(np.asarray(loaded["wide"]), wide)
    assert (loaded["a"] is loaded["b"], loaded["part"].tolist()) == (True, [3, 1])


def test_load_into_names_like_for_immutable_arrays(path):
    dv.save(path, [jnp.ones(3)])
    with pytest.raises(ValueError, match=r"'0'.*like="):
        dv.load_into(path, [jnp.zeros(3)])


def test_a_templates_sharding_and_device(path):
    code = """
        import jax
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
        values = np.arange(24, dtype="f4").reshape(4, 6)
        places = [NamedSharding(mesh, spec) for spec in (P("x", "y"), P(None, "y"), P())]
        dv.save(sys.argv[1], [jax.device_put(values, places[0])] * 3 + [values] * 2)
        template = [jax.ShapeDtypeStruct((4, 6), "bfloat16", sharding=place) for place in places]
        template += [jax.device_put(values * 0, jax.devices()[3]), jax.numpy.zeros((4, 6))]
        loaded = dv.load(sys.argv[1], like=template)
        for array, like in zip(loaded, template):
            assert (array.sharding, array.dtype) == (like.sharding, like.dtype)
            assert all((part.data == values[part.index]).all() for part in array.addressable_shards)
        explicit = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))
        with jax.set_mesh(explicit):
            abstract = jax.eval_shape(lambda: jax.numpy.zeros((4, 6), out_sharding=P("x")))
            array = dv.load(sys.argv[1], like=[abstract], select="0")[0]
        assert array.sharding.mesh == explicit and (np.asarray(array) == values).all()
        print([array.committed for array in loaded])
    """
    env = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
    assert run_python(code, path, env=env) == "[True, True, True, True, False]"
