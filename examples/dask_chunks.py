"""Maps a kernel over chunks of a device array on a Dask cluster, and survives lost workers.

usage: python dask_chunks.py [--device SPEC] [--workers N] [--size N]
"""

import argparse
import sys
from concurrent.futures import CancelledError

import numpy as np
from distributed import Client, KilledWorker, LocalCluster
from numpy.typing import NDArray

import devferry as dv
from devferry import lang
from devferry.interop.dask import DevicePlugin

CHUNKS = 8
ATTEMPTS = 4
BLOCK = (32, 4)


@dv.jit("void(float32[:, :], float32[:, :])")
def sharpen(out, image):
    """`image` has one more pixel than `out` on every side."""
    x, y = lang.grid(2)
    if y < out.shape[0] and x < out.shape[1]:
        around = image[y, x + 1] + image[y + 2, x + 1] + image[y + 1, x] + image[y + 1, x + 2]
        out[y, x] = 5 * image[y + 1, x + 1] - around


def sharpen_with_numpy(image: NDArray[np.float32]) -> NDArray[np.float32]:
    around = image[:-2, 1:-1] + image[2:, 1:-1] + image[1:-1, :-2] + image[1:-1, 2:]
    return 5 * image[1:-1, 1:-1] - around


def apply(chunk: dv.Array, kernel: dv.Kernel) -> tuple[dv.Array, int]:
    """The Dask task. Returns the filtered chunk, and how many programs it had to compile."""
    before = kernel.cache_info().compiled
    rows, columns = (extent - 2 for extent in chunk.shape)
    out = dv.empty((rows, columns), chunk.dtype, device=chunk.device)
    kernel[(-(-columns // BLOCK[0]), -(-rows // BLOCK[1])), BLOCK](out, chunk)
    return out, kernel.cache_info().compiled - before


def map_chunks(client: Client, kernel: dv.Kernel, image: dv.Array) -> tuple[dv.Array, int]:
    """The filtered image, and how many programs the workers compiled."""
    apply(image[:3, :3], kernel)  # Launch once here, so that the kernel is sent with its binary.
    result = dv.empty([extent - 2 for extent in image.shape], image.dtype, device=image.device)
    width = -(-result.shape[1] // CHUNKS)
    missing, compiled = list(range(0, result.shape[1], width)), 0

    # Dask reruns a dead worker's tasks, but cannot bring back the chunks that were scattered to it.
    for _ in range(ATTEMPTS):
        try:
            # Strips of columns are strided views. Only the elements of each view are sent.
            chunks = client.scatter([image[:, x : x + width + 2] for x in missing], hash=False)
            futures = client.map(apply, chunks, kernel=kernel)
        except (CancelledError, OSError, KeyError):  # Raised if a worker dies meanwhile.
            continue
        for x, future in zip(list(missing), futures, strict=True):
            try:
                strip, count = future.result()
            except (CancelledError, KilledWorker):
                continue
            result[:, x : x + width] = strip
            compiled += count
            missing.remove(x)
        if not missing:
            return result, compiled
        print(f"{len(missing)} chunks were lost with a worker; sending them again")
    raise RuntimeError(f"{len(missing)} chunks are still missing after {ATTEMPTS} attempts")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", help="for the client and every worker (default: their GPUs)")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--size", type=int, default=2048, help="the image's side in pixels")
    options = parser.parse_args()
    if options.size < 3 or options.workers < 1:
        parser.error("it takes an image of at least 3 pixels a side, and at least one worker")

    host = np.random.default_rng(0).random((options.size, options.size), np.float32)
    image = dv.to_device(host, device=options.device)
    cluster = LocalCluster(
        host="127.0.0.1",
        n_workers=options.workers,
        threads_per_worker=1,
        dashboard_address=None,
        # The scheduler still serves health checks at this address. Port 0 picks a free port.
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    )
    with cluster, Client(cluster) as client:
        client.register_plugin(DevicePlugin(options.device))
        result, compiled = map_chunks(client, sharpen, image)

    is_right = np.array_equal(result.get(), sharpen_with_numpy(host))
    print(f"sharpened {image.nbytes} bytes from {image.device} on {options.workers} workers")
    print(f"the workers compiled {compiled} programs")
    print(f"against NumPy: {'ok' if is_right else 'WRONG'}")
    sys.exit(not is_right)


if __name__ == "__main__":
    main()
