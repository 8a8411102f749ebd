"""Different dtypes that have the same name, such as those of numpy-quaddtype's two back ends.

The tests use NumPy's own example user dtypes instead, because those exist on every processor.
"""

import numpy as np
import pytest
from numpy._core._multiarray_umath import _get_sfloat_dtype
from numpy._core._rational_tests import rational

import devferry as dv
from support import assert_same, noise, run_python

Scaled = _get_sfloat_dtype()  # Stores a float64, and its value is that times the dtype's parameter.

SETTINGS = {
    "bare": lambda dtype: dtype,
    "field": lambda dtype: np.dtype([("id", "i8"), ("x", dtype)]),
    "nested": lambda dtype: np.dtype([("outer", [("x", dtype, (2,))])]),
}


def numbers(dtype):
    return np.arange(1.0, 1 + 4 * dtype.itemsize // 8).view(dtype)


@pytest.mark.parametrize("within", SETTINGS.values(), ids=SETTINGS)
def test_only_equal_parameters_match(device, within):
    host = numbers(within(Scaled(2.0)))
    array = dv.to_device(host, device=device)
    assert array.get().dtype == host.dtype
    same, other = (np.zeros(4, within(Scaled(scale))) for scale in (2.0, 3.0))
    dv.copy(same, array)
    assert same.tobytes() == host.tobytes()
    for refused in (
        lambda: dv.copy(other, host),
        lambda: dv.copy(other, array),
        lambda: array.get(other),
        lambda: array.set(dv.view(other)),
    ):
        with pytest.raises(TypeError, match=r"(?=.*scaling=2\.0)(?=.*scaling=3\.0)"):
            refused()
    assert (other.tobytes(), array.tobytes()) == (bytes(other.nbytes), host.tobytes())


def test_assignment_casts_as_numpy_does(device):
    array = dv.zeros(4, Scaled(0.5), device=device)
    array[...] = numbers(Scaled(2.0))
    assert array.get().view("f8").tolist() == [4, 8, 12, 16]


@pytest.mark.parametrize("within", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize("dtype", [Scaled(2.0), np.dtype(rational)], ids=["scaled", "rational"])
def test_a_checkpoint_refuses_what_it_could_not_restore(within, dtype, tmp_path):
    with pytest.raises(TypeError, match=r"'x'.*would come back as"):
        dv.save(tmp_path / "state", {"x": numbers(within(dtype))})
    assert list(tmp_path.iterdir()) == []


def test_a_type_without_parameters_matches_only_itself(device):
    host = noise(3, rational)
    assert_same(dv.to_device(host, device=device), host)
    with pytest.raises(TypeError, match="rational"):
        dv.copy(np.zeros(3, "V8"), host)


def test_a_type_does_not_pass_for_the_one_whose_name_it_has():
    code = """
        from numpy._core._rational_tests import rational
        np.sctypeDict["rational"] = np.int64
        try:
            dv.save(os.devnull, np.zeros(1, rational))
        except TypeError as error:
            print(error)
    """
    assert "would come back as |V8" in run_python(code)
