"""PyTorch tensors: small copies, and moving a model's parameters to each device and to a file."""

import argparse
import functools
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from harness import MIB, Contender, figure, import_torch, print_table, race

import devferry as dv

torch = import_torch()

State = dict[str, Any]


def copier(copy: Callable[[Any, Any], object], dst: Any, src: Any) -> Contender:
    return Contender(functools.partial(copy, dst, src), dst.zero_, lambda: torch.equal(dst, src))


def small_copies(rounds: int) -> None:
    def matrix(side: int, dtype: Any = torch.float32) -> Any:
        return torch.arange(1, side * side + 1).reshape(side, side).to(dtype)

    cases = {
        "float32 2x2": (matrix(2), matrix(2)),
        "float32 16x16 .T": (matrix(16), matrix(16).T),
        "bfloat16 16x16": (matrix(16, torch.bfloat16), matrix(16, torch.bfloat16)),
        "float32 16x16 parameters": [torch.nn.Parameter(matrix(16)) for _ in range(2)],
        "float32 2x2 from NumPy": [torch.from_numpy(matrix(2).numpy()) for _ in range(2)],
        "float32 64x64 .T": (matrix(64), matrix(64).T),
    }
    rows = []
    for label, (dst, src) in cases.items():
        both = {"ours": copier(dv.copy, dst, src), "theirs": copier(torch.Tensor.copy_, dst, src)}
        ours, theirs = race(both, rounds=4 * rounds, calls=2000, cold=False).values()
        rows.append([label, *map(figure, (ours * 1e6, theirs * 1e6, ours / theirs))])
    header = ["Case", "dv.copy", "Tensor.copy_", "ratio"]
    print_table("A copy between two tensors, microseconds; lower ratios are better", header, rows)


def new_state() -> State:
    """The parameters of PyTorch's own Transformer, at its default size."""
    return dict(torch.nn.Transformer(batch_first=True).named_parameters())


def are_equal(state: Mapping[str, Any], expected: State) -> bool:
    def as_tensor(value: Any) -> Any:
        return torch.from_numpy(value.get()) if isinstance(value, dv.Array) else value

    return all(torch.equal(as_tensor(state[name]), tensor) for name, tensor in expected.items())


def filler(fill: Callable[[], object], state: Mapping[str, Any], expected: State) -> Contender:
    """A contender that has to leave `expected` in `state`."""

    def clear() -> None:
        for value in state.values():
            dv.view(value).fill(0)

    return Contender(fill, clear, lambda: are_equal(state, expected))


def each_pair(copy: Callable[[Any, Any], object], dst: State, src: Mapping[str, Any]) -> None:
    for name, value in dst.items():
        copy(value, src[name])


def model(path: Path, rounds: int) -> None:
    import safetensors.torch

    source, target = new_state(), new_state()
    theirs = path.with_suffix(".theirs")

    def pairwise(copy: Callable[[Any, Any], object], dst: State, src: State) -> Contender:
        return filler(functools.partial(each_pair, copy, dst, src), dst, source)

    def saver(save: Callable[[], object], file: Path) -> Contender:
        return Contender(
            save,
            lambda: file.unlink(missing_ok=True),
            lambda: are_equal(safetensors.torch.load_file(file), source),
        )

    def read_ours() -> None:
        with dv.open(path) as file:
            each_pair(lambda tensor, stored: stored.read_into(tensor), target, file)

    def read_theirs() -> None:
        each_pair(torch.Tensor.copy_, target, safetensors.torch.load_file(theirs))

    by_torch = pairwise(torch.Tensor.copy_, target, source)
    races = {"copy to another model": ("Tensor.copy_", pairwise(dv.copy, target, source), by_torch)}
    for device in dv.devices():
        there = {name: dv.to_device(tensor, device=device) for name, tensor in source.items()}
        races[f"copy to {device}"] = ("Tensor.copy_", pairwise(dv.copy, there, source), by_torch)
        races[f"copy from {device}"] = ("Tensor.copy_", pairwise(dv.copy, target, there), by_torch)
    races["save"] = (
        "safetensors",
        saver(lambda: dv.save(path, source, durable=False), path),
        saver(lambda: safetensors.torch.save_file(source, theirs), theirs),
    )
    races["read into a model"] = (
        "safetensors, mapped",
        filler(read_ours, target, source),
        filler(read_theirs, target, source),
    )

    rows = []
    for label, (peer, *both) in races.items():
        ours, other = race(dict(zip((label, peer), both, strict=True)), rounds=rounds).values()
        rows.append([label, figure(ours * 1e3), peer, figure(other * 1e3), figure(other / ours)])
    size = sum(tensor.nbytes for tensor in source.values()) / MIB
    title = f"{len(source)} parameters of {size:.0f} MiB in all, ms"
    print_table(title, ["Work", "devferry", "Peer", "peer", "speed-up"], rows)


def main() -> None:
    """Run both sections."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contender")
    rounds = parser.parse_args().rounds
    print(f"PyTorch {torch.__version__}")
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        small_copies(rounds)
        model(Path(folder, "model.safetensors"), rounds)


if __name__ == "__main__":
    main()
