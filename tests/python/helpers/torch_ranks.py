"""What the ranks of `gloo_ranks.py` run."""

import argparse
import collections
import hashlib
import itertools
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DeviceMesh,
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import devferry as dv
import rank_faults
from devferry.interop.torch import StorageReader, StorageWriter
from processes import wait_until

# Optimizers import this on first use, which takes seconds.
import torch._dynamo  # isort: skip


def training(seed, mesh_shape=None):
    """Its layers split unevenly, one has fewer rows than ranks, and two share a weight."""
    torch.manual_seed(seed)
    layers = collections.OrderedDict(
        up=torch.nn.Linear(7, 12),
        down=torch.nn.Linear(12, 7),
        first=torch.nn.Linear(7, 7),
        tied=torch.nn.Linear(7, 7),
        head=torch.nn.Linear(7, 1),
    )
    model = torch.nn.Sequential(layers)
    model.tied.weight = model.first.weight
    model.register_buffer("seen", torch.tensor(seed))
    if mesh_shape:
        grid = init_device_mesh("cpu", tuple(mesh_shape), mesh_dim_names=("data", "tensor"))
        parallelize_module(
            model, grid["tensor"], {"up": ColwiseParallel(), "down": RowwiseParallel()}
        )
        mesh = grid["data"]
    else:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model.up, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters(), lr=0.01 * (seed + 1))


def train(model, optimizer):
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.linspace(-1, 1, 28).reshape(4, 7)).square().sum().backward()
        optimizer.step()


def digest(model, optimizer):
    """Of all the state, gathered by PyTorch."""
    tensors = dict(model.state_dict())
    for name, parameter in model.named_parameters():
        assert optimizer.state[parameter]["exp_avg"].placements == parameter.placements
        tensors |= {f"{name} {key}": value for key, value in optimizer.state[parameter].items()}
    wholes = {n: t.full_tensor() if isinstance(t, DTensor) else t for n, t in tensors.items()}
    return {
        name: hashlib.sha256(tensor.detach().numpy().tobytes()).hexdigest()
        for name, tensor in wholes.items()
    } | {"groups": str([(group["lr"], group["betas"]) for group in optimizer.param_groups])}


def named_state(model, optimizer):
    return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))


def train_and_save(folder, way, mesh_shape=None):
    model, optimizer = training(1, mesh_shape)
    train(model, optimizer)
    saved, future = digest(model, optimizer), None
    if way == "objects":
        future = dv.save_async(folder, {"model": model, "optim": optimizer}, group=dist.group.WORLD)
    elif way == "named":
        dv.save(folder, named_state(model, optimizer), group=dist.group.WORLD)
    elif way == "dcp":
        dcp.save(named_state(model, optimizer), storage_writer=StorageWriter(folder))
    else:
        own = dist.new_group(backend="gloo")
        future = dcp.async_save(
            named_state(model, optimizer), storage_writer=StorageWriter(folder), process_group=own
        )
    train(model, optimizer)
    if future:
        future.result()
    return saved


def resume(folder, way, mesh_shape=None):
    model, optimizer = training(2, mesh_shape)
    if way == "objects":
        dv.load_into(folder, {"model": model, "optim": optimizer})
    else:
        state = named_state(model, optimizer)
        if way == "dcp":
            dcp.load(state, storage_reader=StorageReader(folder))
        else:
            state = dv.load(folder, like=state)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
        )
    loaded = digest(model, optimizer)
    train(model, optimizer)
    assert digest(model, optimizer)["head.weight"] != loaded["head.weight"]
    return loaded


def every_placement(folder):
    """PyTorch's own distribution of a tensor is the oracle, in both directions."""
    mesh, group = init_device_mesh("cpu", (2, 2)), dist.group.WORLD
    choices = [Replicate(), Shard(0), Shard(1), _StridedShard(0, split_factor=2)]
    wholes, tree = {}, {}
    for shape, placements in itertools.product(
        [(8, 4), (11, 3), (1, 5), (0, 2)], itertools.product(choices, repeat=2)
    ):
        if shape[0] < 8 and choices[-1] in placements:
            continue
        name = f"{shape} {placements}"
        wholes[name] = torch.arange(shape[0] * shape[1]).reshape(shape).bfloat16()
        tree[name] = distribute_tensor(wholes[name], mesh, placements, src_data_rank=None)
    wholes["part of the ranks"], wholes["scalar"] = torch.arange(5), torch.tensor(3.0)
    some = DeviceMesh("cpu", [1, 3])
    tree["part of the ranks"] = distribute_tensor(torch.arange(5), some, [Shard(0)])
    tree["scalar"] = distribute_tensor(torch.tensor(3.0), some, [Replicate()])
    dv.save(folder, tree, group=group)

    loaded, made = dv.load(folder, framework="torch"), dv.load(folder, like=tree)
    zeros = {
        name: DTensor(torch.zeros_like(t.to_local()), t._spec, requires_grad=False)
        for name, t in tree.items()
    }
    dv.load_into(folder, zeros)
    for name, tensor in tree.items():
        assert torch.equal(loaded[name], wholes[name]), name
        for result in (made[name], zeros[name]):
            assert result.placements == tensor.placements
            assert result.to_local().numel() == 0 or torch.equal(
                result.to_local(), tensor.to_local()
            ), name

    with pytest.raises(ValueError, match="redistribute"):
        dv.save(folder, DTensor.from_local(torch.ones(2), mesh, [Partial(), Shard(0)]), group=group)
    with pytest.raises(ValueError, match="group="):
        dv.save(f"{folder}/file", distribute_tensor(torch.ones(4), mesh, [Shard(0), Shard(0)]))


def kill_during_step_2(*arguments):
    return rank_faults.kill_during_step_2(dist.group.WORLD, *arguments)


def survive_rank_2(folder):
    error = kill_during_step_2(f"{folder}/run", 2, "in the write")
    Path(folder, f"raised-{dist.get_rank()}").touch()
    wait_until(lambda: len(list(Path(folder).glob("raised-*"))) == dist.get_world_size() - 1)
    return error


def uneven_rows_in_two_dimensions(folder):
    grid = init_device_mesh("cpu", (3, 2), mesh_dim_names=("data", "tensor"))
    wholes = {str(rows): torch.arange(rows * 2.0).reshape(rows, 2) for rows in (1, 7, 9, 13, 50257)}
    model = torch.nn.ParameterDict(
        {
            name: distribute_tensor(whole, grid["tensor"], [Shard(0)])
            for name, whole in wholes.items()
        }
    )
    holder = torch.nn.Sequential(model)
    fully_shard(holder, mesh=grid["data"])
    dv.save(folder, model, group=dist.group.WORLD)
    loaded = dv.load(folder, framework="torch")
    return all(torch.equal(loaded[name], whole) for name, whole in wholes.items())


def save_step(*arguments):
    rank_faults.save_step(dist.group.WORLD, *arguments)


def everyday(folder):
    def add_up(number):
        dist.all_reduce(total := torch.tensor(number))
        return total.item()

    world = dist.group.WORLD
    rank_faults.fail_each_stage(world, f"{folder}/failed")
    rank_faults.interrupt_each_stage(world, f"{folder}/interrupted")
    rank_faults.save_beside_own_collectives(world, f"{folder}/beside", add_up).result()
    halves = [dist.new_group([0, 2]), dist.new_group([1])]
    rank_faults.save_step(halves[dist.get_rank() % 2], f"{folder}/half-{dist.get_rank() % 2}", 8)

    # Exit waits for a save that is in flight when the group ends.
    state = rank_faults.state_at(9, argparse.Namespace(rank=world.rank(), size=world.size()))
    dv.save_async(f"{folder}/last", state, group=world, progress=lambda *_: time.sleep(0.05))
    dist.destroy_process_group()


def model_state():
    return {
        "rows": torch.arange(35.0).reshape(7, 5),
        "columns": torch.arange(24).reshape(3, 8).bfloat16(),
        "short": torch.ones(1, 4),
        "replica": torch.arange(3),
    }


def distributed_model_state():
    mesh, axes = (
        init_device_mesh("cpu", (dist.get_world_size(),)),
        {"rows": 0, "columns": 1, "short": 0},
    )
    return {
        name: distribute_tensor(tensor, mesh, [Shard(axes[name])]) if name in axes else tensor
        for name, tensor in model_state().items()
    }


def save_for_hugging_face(folder):
    numbers = {"rows": 1, "columns": 2, "short": 2, "replica": 1}
    writer = dcp.HuggingFaceStorageWriter(folder, numbers, save_distributed=True)
    dcp.save(distributed_model_state(), storage_writer=writer)


def fail_in_the_plug_in(folder):
    class FailingPlanner(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            if dist.get_rank() == 1:
                raise OSError("no space")
            return super().resolve_data(item)

    state = distributed_model_state()
    dcp.save(state | {"step": 1}, storage_writer=StorageWriter(folder))
    with pytest.raises(dcp.CheckpointException, match="no space"):
        dcp.save(
            state | {"step": 2}, storage_writer=StorageWriter(folder), planner=FailingPlanner()
        )
    assert dv.load(folder)["step"] == 1
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
    for step in (3, 4):
        dist.barrier()
        dcp.save(state | {"step": step}, storage_writer=StorageWriter(folder), planner=planner)
        assert dv.load(folder)["step"] == step
