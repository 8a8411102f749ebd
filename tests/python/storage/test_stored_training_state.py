"""What write_restoring_fixtures.py once stored is still restored."""

import pytest

import devferry as dv
from support import ROOT
from write_restoring_fixtures import training_state

FOLDER = ROOT / "tests" / "fixtures" / "restoring"
STORED = sorted(str(path.relative_to(FOLDER)) for path in FOLDER.glob("*/*"))


def test_the_first_version_is_still_stored():
    assert {"0.2.0/shards", "0.2.0/state.safetensors"} <= set(STORED)


@pytest.mark.parametrize("name", STORED)
def test_every_note_is_still_understood(name):
    expected = training_state()
    loaded = dv.load_into(FOLDER / name, dict.fromkeys(expected))
    assert repr(loaded) == repr(expected)
    model = loaded["model"]
    assert (model._metadata, model["tied"] is model["weight"]) == ({"": {"version": 3}}, True)
    assert model["weight"].stride() == expected["model"]["weight"].stride()
    assert loaded["arrays"][0].flags.f_contiguous
