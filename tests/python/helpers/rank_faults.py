"""What real ranks do to show that a save survives them. It works for any kind of group.

usage: mpiexec -n N python rank_faults.py FUNCTION [ARGUMENT...]
"""

import itertools
import os
import signal
import sys
import time
from unittest import mock

import pytest

import devferry as dv
from devferry._groups import link_to
from support import assert_same, ramp
from thread_ranks import cut

# A save has five rounds of messages. The file is written before the fourth, and rank 0 commits
# before the fifth.
STAGES = [
    "before 1",
    "after 1",
    "after 2",
    "after 3",
    "in the write",
    "before 4",
    "after 4",
    "before 5",
]


def field_at(step):
    return ramp(7, 50_000) + step


def state_at(step, link):
    return {"w": cut(field_at(step), link.rank, link.size), "step": step}


def at_stage(stage, link, fault):
    """Patches the link, so that the next save calls `fault` at that stage."""
    rounds, gather = itertools.count(1), link.all_gather

    def faulty_gather(message):
        number = next(rounds)
        if stage == f"before {number}":
            fault()
        gathered = gather(message)
        if stage == f"after {number}":
            fault()
        return gathered

    return mock.patch.object(link, "all_gather", faulty_gather)


def save_step(group, folder, step):
    link = link_to(group, in_background=True)
    with dv.CheckpointManager(folder, keep=1, group=group) as manager:
        manager.save(int(step), state_at(int(step), link))


def kill_during_step_2(group, folder, victim, stage):
    """Returns the name of the error that a survivor gets, if any."""

    def die(*_):
        if link.rank == int(victim):
            os.kill(os.getpid(), signal.SIGKILL)

    link, manager = (
        link_to(group, in_background=True),
        dv.CheckpointManager(folder, keep=1, group=group),
    )
    manager.save(1, state_at(1, link)).result()
    with at_stage(stage, link, die):
        if stage == "in the write":
            future = dv.save_async(
                manager.path(2),
                state_at(2, link),
                group=group,
                progress=lambda done, _: done and die(),
            )
        else:
            future = manager.save(2, state_at(2, link))
        return type(future.exception()).__name__


def interrupt_each_stage(group, folder):
    """A Ctrl-C on one rank stops the save on all, unless it comes after that rank's last report."""
    link = link_to(group, in_background=False)
    dv.save(folder, state_at(0, link), group=group)
    cases = itertools.product(range(link.size), [stage for stage in STAGES if stage[-1].isdigit()])
    for step, (victim, stage) in enumerate(cases, 1):
        is_victim, is_late = link.rank == victim, stage[-1] in "45"
        with at_stage(
            stage if is_victim else None, link, lambda: signal.raise_signal(signal.SIGINT)
        ):
            if is_late and not is_victim:
                dv.save(folder, state_at(step, link), group=group)
            else:
                with pytest.raises(KeyboardInterrupt if is_victim else dv.Error):
                    dv.save(folder, state_at(step, link), group=group)
        assert (dv.load(folder)["step"] == step) == is_late
        link.all_gather(b"loaded")


def fail_each_stage(group, folder):
    def failing(error):
        def fail(*_):
            raise error

        return fail

    link = link_to(group, in_background=True)
    dv.save(folder, state_at(1, link), group=group)
    faults = [
        (TypeError, {"tree": {"w": object()}}),
        (
            ValueError,
            {
                "tree": state_at(2, link)
                | {"w": dv.Shard(field_at(2)[:1], shape=(7, 50_000), offset=(3, 0))}
            },
        ),
        (ValueError, {"tree": state_at(2, link) | {"step": 3}}),
        (OSError, {"progress": failing(OSError(28, "No space left on device"))}),
        (OSError, {"path": f"{folder}/no/such"}),
    ]
    for victim, (kind, changes), save in itertools.product(
        range(link.size), faults, (dv.save, dv.save_async)
    ):
        arguments = {"path": folder, "tree": state_at(2, link)} | (
            changes if link.rank == victim else {}
        )
        with pytest.raises(kind):
            save(**arguments, group=group).result()
        assert_same(dv.load(folder)["w"], field_at(1))
    dv.save(folder, state_at(2, link), group=group)
    assert len(os.listdir(folder)) == link.size + 1


def save_beside_own_collectives(group, folder, add_up):
    """The ranks' saves are at different stages as their own collectives pass."""
    from processes import assert_loopback_only  # It imports Dask, which the other jobs can skip.

    link = link_to(group, in_background=True)
    for step in range(6):
        future = dv.save_async(
            folder,
            state_at(step, link),
            group=group,
            progress=lambda *_: time.sleep(0.01 * link.rank),
        )
        for number in range(20):
            assert add_up(number + link.rank) == number * link.size + sum(range(link.size))
    assert_loopback_only(os.getpid())
    return future


def check_step(path, step):
    loaded = dv.load(path)
    assert loaded["step"] == step
    assert_same(loaded["w"], field_at(step))


def everyday_under_mpi(world, folder):
    from mpi4py import MPI

    fail_each_stage(world, f"{folder}/failed")
    interrupt_each_stage(world, f"{folder}/interrupted")
    save_beside_own_collectives(world, f"{folder}/beside", world.allreduce).result()

    # Saves that are in flight when their communicator is freed, and when MPI ends.
    slowly = {"progress": lambda *_: time.sleep(0.05)}
    half = world.Split(world.rank % 2)
    dv.save_async(f"{folder}/half-{world.rank % 2}", state_at(8, half), group=half, **slowly)
    half.Free()
    dv.save_async(f"{folder}/last", state_at(9, world), group=world, **slowly)
    MPI.Finalize()


def leave_in_flight(world, folder):
    dv.save_async(folder, state_at(4, world), group=world, progress=lambda *_: time.sleep(0.05))


if __name__ == "__main__":
    from mpi4py import MPI

    globals()[sys.argv[1]](MPI.COMM_WORLD, *sys.argv[2:])
