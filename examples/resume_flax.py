"""Train a Flax model with optax, stop, and resume it bit for bit in a new process.

usage: python examples/resume_flax.py

It needs `pip install flax optax`.
"""

import argparse
import hashlib
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState

import devferry as dv

STEPS, STOP_AT = 8, 4


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dropout(0.2, deterministic=False)(nn.relu(nn.Dense(32)(x)))
        return nn.Dense(1)(x)


def build():
    key, start = jax.random.split(jax.random.key(secrets.randbits(31)))
    parameters = Network().init(start, np.zeros((1, 8), "float32"))["params"]
    schedule = optax.cosine_decay_schedule(1e-2, STEPS)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    return {
        "train": TrainState.create(apply_fn=Network().apply, params=parameters, tx=optimizer),
        "key": key,
    }


@jax.jit
def step(state):
    key, data, dropout = jax.random.split(state["key"], 3)
    x = jax.random.normal(data, (16, 8))
    train = state["train"]

    def loss(parameters):
        y = train.apply_fn({"params": parameters}, x, rngs={"dropout": dropout})
        return ((y - x.sum(1, keepdims=True)) ** 2).mean()

    return {"train": train.apply_gradients(grads=jax.grad(loss)(train.params)), "key": key}


def train(state, until):
    while state["train"].step < until:
        state = step(state)
    return state


def fingerprint(state):
    leaves = [*jax.tree.leaves(state["train"]), jax.random.key_data(state["key"])]
    return hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in leaves)).hexdigest()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--resume", metavar="PATH", help="finish the run that was saved there")
    arguments = parser.parse_args()
    if arguments.resume:
        state = dv.load(arguments.resume, like=build())
        print(fingerprint(train(state, STEPS)))
        return 0

    state = train(build(), STOP_AT)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "state.safetensors")
        dv.save(path, state)
        command = [sys.executable, *sys.argv, "--resume", path]
        resumed = subprocess.check_output(command, text=True).strip()
    uninterrupted = fingerprint(train(state, STEPS))
    print(f"uninterrupted: {uninterrupted}\nresumed:       {resumed}")
    return 0 if resumed == uninterrupted else 1


if __name__ == "__main__":
    sys.exit(main())
