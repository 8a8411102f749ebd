"""Arrays compare by identity, and say so where the caller probably meant values."""

import operator
import weakref
from unittest import mock

import numpy as np
import pytest

import devferry as dv

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("compare", [operator.eq, operator.ne])
def test_two_elements_warn_once_at_the_callers_line(device, compare):
    array = dv.zeros(2, device=device)
    with pytest.warns(UserWarning, match=r"\.item\(\)") as caught:
        assert compare(array[0], array[1]) is (compare is operator.ne)
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(UserWarning):
        compare(array[0], array[0])


@pytest.mark.parametrize("compare", [operator.eq, operator.ne])
@pytest.mark.parametrize("number", [0, 0.0, False, 0j])
def test_a_number_is_refused_on_either_side(device, compare, number):
    element = dv.zeros((), device=device)
    for operands in [(element, number), (number, element)]:
        with pytest.raises(TypeError, match=r"\.item\(\)"):
            compare(*operands)


@pytest.mark.parametrize(("dtype", "value"), [("U2", "ab"), ("S2", b"ab"), ("i4,i4", (1, 2))])
def test_a_string_or_record_warns(device, dtype, value):
    element = dv.to_device(np.array(value, dtype), device=device)
    with pytest.warns(UserWarning, match=r"\.item\(\)") as caught:
        assert [element == value, value == element] == [False, False]
    assert len(caught) == 2


def test_containers_and_sentinels_are_quiet(device):
    array = dv.zeros(2, device=device)
    first, second = array
    assert operator.eq(first, first)
    assert not operator.ne(first, first)
    assert first not in [None, "auto", object(), array, ()]
    assert array != array[:]
    assert first == mock.ANY
    assert [first, second] == [first, second]
    assert {first: 1, second: 2}[second] == weakref.WeakKeyDictionary({second: 2})[second]
    assert len({first, second, first}) == 2


def test_a_subclass_with_its_own_equality_decides():
    class Plain(dv.Array):
        pass

    class Agreeable(dv.Array):
        __hash__ = None

        def __eq__(self, other):
            return True

    assert Plain((), "i4", device="cpu") == Agreeable((), "i4", device="cpu")
