"""Loader processes convert images straight into shared memory, and a trainer uses them in place.

usage: python image_batches.py [DEVICE]

DEVICE is cpu, or a CUDA GPU such as cuda:0.
"""

import sys
import time
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import devferry as dv

BATCHES, BATCH, SIDE, MARGIN, LOADERS = 40, 32, 128, 8, 2


def decode(number: int) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Stands in for a decoder: BGR pixels, in which each image's label is the brightest of RGB."""
    random = np.random.default_rng(number)
    labels = random.integers(3, size=BATCH)
    pixels = random.integers(128, size=(BATCH, SIDE + MARGIN, SIDE + MARGIN, 3), dtype=np.uint8)
    pixels[np.arange(BATCH), :, :, 2 - labels] += 64
    return pixels, labels


def as_rgb_planes(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """A view that crops the images, and turns them into planes of red, green and blue."""
    return pixels[:, MARGIN:, MARGIN:, ::-1].transpose(0, 3, 1, 2)


class Batches(IterableDataset[dv.Shared]):
    """Each loader takes its turn of the batches."""

    def __init__(self, device: str) -> None:
        self.device = device

    def __iter__(self) -> Iterator[dv.Shared]:
        loader = get_worker_info()
        pool = dv.Pool(self.device, shareable=True)
        for number in range(loader.id if loader else 0, BATCHES, LOADERS if loader else 1):
            pixels, labels = decode(number)
            # A block comes back to the pool when the trainer drops the batch that was in it.
            images = dv.empty((BATCH, 3, SIDE, SIDE), "float32", allocator=pool)
            dv.copy(images, as_rgb_planes(pixels), casting="safe")  # All of it in one pass.
            yield dv.share((number, torch.from_dlpack(images), torch.from_numpy(labels)))


def main(device: str = "cpu") -> int:
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 3)
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.2)
    batches = DataLoader(
        Batches(device), batch_size=None, num_workers=LOADERS, multiprocessing_context="spawn"
    )

    times = []
    for handle in batches:
        number, images, labels = handle.open()
        scores = model(images / 255)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(scores, labels.to(device)).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        times.append(time.perf_counter())

    rate = (len(times) - 1) * BATCH / (times[-1] - times[0])
    accuracy = (scores.argmax(1).cpu() == labels).float().mean()
    is_intact = np.array_equal(images.cpu().numpy(), as_rgb_planes(decode(number)[0]))
    print(f"{len(times)} batches from {LOADERS} loaders on {images.device}: {rate:.0f} images/s")
    print(f"last batch: {'intact' if is_intact else 'WRONG'}, accuracy {accuracy:.0%}")
    return 0 if is_intact else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
