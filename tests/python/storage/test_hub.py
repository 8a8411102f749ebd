"""A real model, downloaded from Hugging Face. `make test-hub`."""

import sys

import pytest
import torch

import devferry as dv
from devferry._command import main
from support import ROOT, run

pytestmark = pytest.mark.hub


def test_a_real_model_loads_as_safetensors_reads_it_and_survives_a_save(targets):
    example = ROOT / "examples" / "huggingface.py"
    printed = run(sys.executable, example, "google-t5/t5-small", *targets, timeout=1800)
    title, *results = printed.splitlines()
    assert title.endswith("242 MB")
    assert [line.split(": ")[::2] for line in results] == [[str(one), "ok"] for one in targets]


def test_a_real_model_loads_into_an_existing_bfloat16_model(tmp_path):
    from huggingface_hub import snapshot_download
    from transformers import AutoConfig, AutoModelForMaskedLM

    patterns = ["config.json", "model.safetensors"]
    folder = snapshot_download("distilbert/distilbert-base-uncased", allow_patterns=patterns)
    expected = AutoModelForMaskedLM.from_pretrained(folder, dtype=torch.bfloat16).state_dict()
    model = AutoModelForMaskedLM.from_config(
        AutoConfig.from_pretrained(folder), dtype=torch.bfloat16
    )
    dv.load_into(folder, model, casting="same_kind")
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)

    dv.save(tmp_path / "shards", model, max_shard_size="50MB")
    options = ["--dtype", "bfloat16", "--max-shard-size", "50MB"]
    assert main(["export", folder, str(tmp_path / "exported"), *options]) == 0
    for written in (tmp_path / "shards", tmp_path / "exported"):
        model.config.save_pretrained(written)
        opened = AutoModelForMaskedLM.from_pretrained(written).state_dict()
        torch.testing.assert_close(opened, expected, rtol=0, atol=0)
