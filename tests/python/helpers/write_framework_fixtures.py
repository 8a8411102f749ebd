"""Stores `Packed` pickles of tensors and JAX arrays, which every later version must load.

usage: python write_framework_fixtures.py ../../fixtures/frameworks/VERSION

It refuses a folder that exists: stored files are never rewritten.
"""

import sys
from pathlib import Path

import jax.numpy as jnp
import torch

import devferry as dv
import write_pickle_fixtures


def samples():
    matrix, labelled = torch.arange(6.0).reshape(2, 3), torch.ones(2, dtype=torch.bfloat16)
    labelled.label = "first"
    return {
        "parameter": torch.nn.Parameter(matrix),
        "column": matrix[:, 1],
        "array": dv.view(matrix),
        "lazy": torch.tensor([1 + 2j]).conj().imag,
        "labelled": labelled,
        "jax": jnp.arange(3),
        "weak": jnp.asarray(1.0),
    }


if __name__ == "__main__":
    write_pickle_fixtures.store(dv.pack(samples()), Path(sys.argv[1]))
