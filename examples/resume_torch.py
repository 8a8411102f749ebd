"""Train a small transformer, stop, and resume it bit for bit in a new process.

usage: python examples/resume_torch.py [--unfused]

It needs `pip install torch transformers`.
"""

import argparse
import hashlib
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import devferry as dv

STEPS, STOP_AT = 8, 4


class Captioner(torch.nn.Module):
    """A language model with tied embeddings, behind a channels-last convolution."""

    def __init__(self):
        super().__init__()
        self.eye = torch.nn.Conv2d(3, 32, 3).to(memory_format=torch.channels_last)
        self.norm = torch.nn.BatchNorm2d(32)
        config = GPT2Config(
            vocab_size=100, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
        )
        self.text = GPT2LMHeadModel(config)

    def forward(self, images, words):
        seen = self.norm(self.eye(images)).mean((2, 3))[:, None]
        logits = self.text(inputs_embeds=self.text.transformer.wte(words) + seen).logits
        return torch.nn.functional.cross_entropy(logits[:, :-1].mT, words[:, 1:])


def random_states():
    return {
        "torch": torch.get_rng_state(),
        "numpy": np.random.get_state(),
        "python": random.getstate(),
    }


def build(fused):
    model = Captioner()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=fused)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=STEPS + 1)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}


def save(path, state):
    dv.save(path, state | {"random": random_states()})


def resume(path, fused):
    state = dv.load_into(path, build(fused) | {"random": random_states()})
    states = state.pop("random")
    torch.set_rng_state(states["torch"])
    np.random.set_state(states["numpy"])
    random.setstate(states["python"])
    return state


def train(state, until):
    while state["step"] < until:
        images = torch.randn(4, 3, 8, 8).to(memory_format=torch.channels_last) * random.random()
        words = torch.from_numpy(np.random.randint(100, size=(4, 12)))
        state["optimizer"].zero_grad()
        state["model"](images, words).backward()
        state["optimizer"].step()
        state["scheduler"].step()
        state["step"] += 1


def fingerprint(state):
    moments = [one for part in state["optimizer"].state.values() for one in part.values()]
    tensors = [*state["model"].state_dict().values(), *moments]
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--unfused", action="store_true", help="use AdamW's unfused steps")
    parser.add_argument("--resume", metavar="PATH", help="finish the run that was saved there")
    arguments = parser.parse_args()
    if arguments.resume:
        state = resume(arguments.resume, not arguments.unfused)
        train(state, STEPS)
        print(fingerprint(state))
        return 0

    state = build(not arguments.unfused)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "state.safetensors")
        train(state, STOP_AT)
        save(path, state)
        train(state, STEPS)
        command = [sys.executable, *sys.argv, "--resume", path]
        resumed = subprocess.check_output(command, text=True).strip()
    print(f"uninterrupted: {fingerprint(state)}\nresumed:       {resumed}")
    return 0 if resumed == fingerprint(state) else 1


if __name__ == "__main__":
    sys.exit(main())
