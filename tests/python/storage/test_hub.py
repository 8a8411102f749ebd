"""A real model, downloaded from Hugging Face. `make test-hub`."""

import sys

import pytest

from support import ROOT, run

pytestmark = pytest.mark.hub


def test_a_real_model_loads_as_safetensors_reads_it_and_survives_a_save(targets):
    example = ROOT / "examples" / "huggingface.py"
    printed = run(sys.executable, example, "google-t5/t5-small", *targets, timeout=1800)
    title, *results = printed.splitlines()
    assert title.endswith("242 MB")
    assert [line.split(": ")[::2] for line in results] == [[str(one), "ok"] for one in targets]
