"""Solves the heat equation in a box, on MPI ranks that each keep a block of it on their device.

usage: export MPIR_CVAR_CH4_NETMOD=ucx UCX_TLS=self,sm
       mpiexec.gforker -n 4 python -m mpi4py heat_mpi.py [--steps N] [--checkpoints FOLDER] [...]

These settings keep MPICH on this machine, with no open port. Across machines, use plain `mpiexec`.

One wall is hot and the others are cold. If the folder holds a checkpoint, the solver resumes from
it, on any number of ranks. With `-m mpi4py`, an error on one rank aborts all the ranks.
"""

import argparse
import itertools
import math
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5

import devferry as dv
from devferry import lang

RATE = 1 / 256
HOT = 100
THREADS = (32, 4, 1)

Box = tuple[range, ...]


@dv.jit("void(float32[:, :, :], float32[:, :, :])")
def diffuse(out, u):
    """`u` has one more cell than `out` on every side."""
    x, y, z = lang.grid(3)
    if z < out.shape[0] and y < out.shape[1] and x < out.shape[2]:
        around = u[z, y + 1, x + 1] + u[z + 2, y + 1, x + 1]
        around = around + u[z + 1, y, x + 1] + u[z + 1, y + 2, x + 1]
        around = around + u[z + 1, y + 1, x] + u[z + 1, y + 1, x + 2]
        centre = u[z + 1, y + 1, x + 1]
        out[z, y, x] = centre + RATE * (around - 6 * centre)


def launch(kernel: dv.Kernel, out: dv.Array, u: dv.Array, queue: dv.Queue) -> None:
    grid = [math.ceil(n / threads) for n, threads in zip(out.shape[::-1], THREADS, strict=True)]
    kernel[grid, THREADS, queue](out, u)


def inside(field: dv.Array) -> dv.Array:
    """A block without its halo."""
    return field[1:-1, 1:-1, 1:-1]


def layer(axis: int, index: int) -> tuple[slice | int, ...]:
    """The index that selects one plane of a block with its halo, without the plane's edges."""
    return tuple(index if each == axis else slice(1, -1) for each in range(3))


def within(box: Box, outer: Box) -> tuple[slice, ...]:
    """The index that selects `box` from an array that covers `outer`."""
    return tuple(
        slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True)
    )


@dataclass
class Face:
    """A side shared with a neighbouring block. Its buffers are pinned, so any MPI can use them."""

    neighbour: int
    own: tuple[slice | int, ...]
    halo: tuple[slice | int, ...]
    outgoing: dv.Array
    incoming: dv.Array


class Block:
    """One rank's part of the box, with a halo of one cell."""

    def __init__(self, comm: MPI.Cartcomm, shape: list[int], queue: dv.Queue) -> None:
        self.comm, self.queue = comm, queue
        self.box = tuple(
            range(n * at // parts, n * (at + 1) // parts)
            for n, at, parts in zip(shape, comm.coords, comm.dims, strict=True)
        )
        padded = [len(extent) + 2 for extent in self.box]
        self.field, self.spare = (dv.zeros(padded, "f4", device=queue.device) for _ in range(2))
        if self.box[0].start == 0:
            self.field[0] = self.spare[0] = HOT

        self.faces = []
        for axis in range(3):
            for neighbour, own, halo in zip(comm.Shift(axis, 1), (1, -2), (0, -1), strict=True):
                if neighbour != MPI.PROC_NULL:
                    plane = self.field[layer(axis, own)].shape
                    pinned = [dv.empty(plane, "f4", device=queue.device, kind="host") for _ in "io"]
                    self.faces.append(Face(neighbour, layer(axis, own), layer(axis, halo), *pinned))

        # One rank compiles, and the others get the binary.
        if comm.rank == 0:
            launch(diffuse, inside(self.spare), self.field, queue)
            queue.synchronize()
        self.kernel = pkl5.Intracomm(comm).bcast(diffuse)

    def start(self) -> None:
        z, y, x = np.ix_(*self.box)
        inside(self.field).set((3 * z + 5 * y + 7 * x) % 17)

    def step(self) -> None:
        """Advances one step, exchanging faces while the device updates cells that need no halo."""
        for face in self.faces:
            dv.copy(face.outgoing, self.field[face.own], queue=self.queue)
        if min(map(len, self.box)) > 2:
            launch(self.kernel, inside(inside(self.spare)), inside(self.field), self.queue)

        # Handing a buffer to MPI waits for the copies into or out of it, but not for the kernel.
        requests = [self.comm.Irecv(face.incoming, face.neighbour) for face in self.faces]
        requests += [self.comm.Isend(face.outgoing, face.neighbour) for face in self.faces]
        MPI.Request.Waitall(requests)

        for face in self.faces:
            dv.copy(self.field[face.halo], face.incoming, queue=self.queue)
        for axis, end in itertools.product(range(3), (slice(None, 3), slice(-3, None))):
            slab = (slice(None),) * axis + (end,)
            launch(self.kernel, inside(self.spare[slab]), self.field[slab], self.queue)
        self.field, self.spare = self.spare, self.field


class Checkpoints:
    """Saves and restores the blocks, in a folder that every rank must be able to access.

    Each rank saves its own block. Only after all have finished does rank 0 record that step in
    `latest`, so a crash at any moment leaves a complete checkpoint.
    """

    def __init__(self, folder: Path, block: Block, shape: list[int]) -> None:
        self.folder, self.block, self.shape = folder, block, shape
        self.latest = folder / "latest.safetensors"
        folder.mkdir(parents=True, exist_ok=True)

    def piece(self, step: int, rank: int) -> Path:
        return self.folder / f"step-{step}-rank-{rank}.safetensors"

    def save(self, step: int) -> None:
        comm = self.block.comm
        dv.save(self.piece(step, comm.rank), {"field": inside(self.block.field)})
        boxes = comm.gather([(extent.start, extent.stop) for extent in self.block.box])
        if comm.rank == 0:
            dv.save(self.latest, {"step": step, "shape": self.shape, "boxes": boxes})
            kept = {self.piece(step, rank) for rank in range(comm.size)}
            for stale in set(self.folder.glob("step-*-rank-*.safetensors")) - kept:
                stale.unlink()
        comm.Barrier()

    def resume(self) -> int | None:
        """Reads this rank's cells, and no others, from whichever pieces hold them."""
        if not self.latest.exists():
            return None
        saved = dv.load(self.latest)
        if saved["shape"] != self.shape:
            sys.exit(f"{self.folder} holds a box of shape {saved['shape']}, not {self.shape}")
        mine = self.block.box
        for rank, bounds in enumerate(saved["boxes"]):
            theirs = tuple(range(*pair) for pair in bounds)
            common = tuple(
                range(max(a.start, b.start), min(a.stop, b.stop))
                for a, b in zip(mine, theirs, strict=True)
            )
            if all(common):
                with dv.open(self.piece(saved["step"], rank)) as piece:
                    target = inside(self.block.field)[within(common, mine)]
                    piece["field"][within(common, theirs)].read_into(target)
        say(f"resuming at step {saved['step']}, which {len(saved['boxes'])} ranks saved")
        return saved["step"]


def write_result(path: Path, block: Block, shape: list[int]) -> None:
    pieces = pkl5.Intracomm(block.comm).gather((block.box, dv.pack(inside(block.field))))
    if block.comm.rank == 0:
        whole = np.empty(shape, "f4")
        for box, packed in pieces:
            dv.copy(whole[within(box, tuple(map(range, shape)))], packed.unpack(device="cpu"))
        np.save(path, whole)


def say(text: str) -> None:
    if MPI.COMM_WORLD.rank == 0:
        print(text, flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", type=int, nargs=3, default=[96, 96, 96], metavar="N")
    parser.add_argument("--steps", type=int, default=200, help="the step to stop at")
    parser.add_argument("--device", nargs="+", help="specs that a machine's ranks take in turn")
    parser.add_argument("--checkpoints", type=Path, metavar="FOLDER")
    parser.add_argument("--every", type=int, default=50, help="steps between checkpoints")
    parser.add_argument("--output", type=Path, metavar="FILE.npy", help="for the final field")
    options = parser.parse_args()
    if options.every < 1:
        parser.error("--every must be at least 1")
    return options


def main() -> None:
    options, world = parse_options(), MPI.COMM_WORLD
    dims = MPI.Compute_dims(world.size, 3)[::-1]
    layout = " x ".join(map(str, dims))
    if any(n < parts for n, parts in zip(options.shape, dims, strict=True)):
        sys.exit(f"a box of shape {options.shape} is too small for {layout} ranks")
    specs = options.device or [None]
    queue = dv.Queue(specs[world.Split_type(MPI.COMM_TYPE_SHARED).rank % len(specs)])
    block = Block(world.Create_cart(dims, reorder=False), options.shape, queue)
    say(f"{layout} ranks, the first on {queue.device}")

    checkpoints = options.checkpoints and Checkpoints(options.checkpoints, block, options.shape)
    step = checkpoints.resume() if checkpoints else None
    if step is None:
        step = 0
        block.start()
    while step < options.steps:
        block.step()
        step += 1
        if checkpoints and (step % options.every == 0 or step == options.steps):
            checkpoints.save(step)
    queue.synchronize()

    total = world.allreduce(inside(block.field).get().sum(dtype="f8"))
    say(f"mean temperature at step {step}: {total / math.prod(options.shape):.4f}")
    if options.output:
        write_result(options.output, block, options.shape)


if __name__ == "__main__":
    main()
