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
        self.comm, self.shape, self.queue = comm, shape, queue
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

    def state(self) -> dict[str, dv.Shard]:
        """What a checkpoint holds: this rank's cells, as a part of the whole box."""
        corner = [extent.start for extent in self.box]
        return {"field": dv.Shard(inside(self.field), shape=self.shape, offset=corner)}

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


def solve(block: Block, options: argparse.Namespace) -> int:
    """Returns the step that it has reached."""
    block.start()
    if not options.checkpoints:
        for _ in range(options.steps):
            block.step()
        return max(options.steps, 0)

    with dv.CheckpointManager(options.checkpoints, keep=1, group=block.comm) as checkpoints:
        if step := checkpoints.latest() or 0:
            dv.load_into(checkpoints.path(step), block.state())  # Reads only this rank's cells.
            say(f"resuming at step {step}")
        while step < options.steps:
            block.step()
            step += 1
            if step % options.every == 0 or step == options.steps:
                checkpoints.save(step, block.state())  # It is written while the solver goes on.
    return step


def write_result(path: Path, block: Block) -> None:
    box = tuple(slice(extent.start, extent.stop) for extent in block.box)
    pieces = pkl5.Intracomm(block.comm).gather((box, dv.pack(inside(block.field))))
    if block.comm.rank == 0:
        whole = np.empty(block.shape, "f4")
        for index, packed in pieces:
            dv.copy(whole[index], packed.unpack(device="cpu"))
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

    step = solve(block, options)
    queue.synchronize()

    total = world.allreduce(inside(block.field).get().sum(dtype="f8"))
    say(f"mean temperature at step {step}: {total / math.prod(options.shape):.4f}")
    if options.output:
        write_result(options.output, block)


if __name__ == "__main__":
    main()
