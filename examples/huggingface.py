"""Load a model from Hugging Face onto each device, then save it with checksums and load it again.

usage: python examples/huggingface.py [MODEL [DEVICE ...]]

It needs `pip install huggingface_hub safetensors`. The default model is 242 MB.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes  # noqa: F401  With it, the safetensors package can read bfloat16.
import safetensors.numpy
from huggingface_hub import snapshot_download

import devferry as dv


def are_equal(arrays, expected):
    return arrays.keys() == expected.keys() and all(
        (array.shape, array.dtype) == (expected[name].shape, expected[name].dtype)
        and array.tobytes() == expected[name].tobytes()
        for name, array in arrays.items()
    )


def check(folder, device, expected):
    start = time.perf_counter()
    weights = dv.load(folder, device=device)  # One file or shards, whichever the folder has.
    seconds = time.perf_counter() - start
    is_right = are_equal(weights, expected)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.safetensors")
        dv.save(path, weights)
        del weights
        is_right &= are_equal(dv.load(path), expected)
        is_right &= are_equal(safetensors.numpy.load_file(path), expected)
    print(
        f"{device}: loaded in {seconds:.2f} s, saved and reloaded: {'ok' if is_right else 'WRONG'}"
    )
    return is_right


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="google-t5/t5-small")
    parser.add_argument("devices", nargs="*", type=dv.Device, default=[], help="default: all")
    arguments = parser.parse_args()

    patterns = ["model*.safetensors", "model.safetensors.index.json"]
    folder = Path(snapshot_download(arguments.model, allow_patterns=patterns))
    expected = {}
    for file in folder.glob(patterns[0]):
        expected |= safetensors.numpy.load_file(file)
    megabytes = sum(tensor.nbytes for tensor in expected.values()) / 1e6
    print(f"{arguments.model}: {len(expected)} tensors, {megabytes:.0f} MB")
    results = [check(folder, device, expected) for device in arguments.devices or dv.devices()]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
