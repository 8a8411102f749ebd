"""`save(folder, tree, max_shard_size=)`."""

import json
import os
import shutil
import subprocess
import sys
import threading

import fsspec
import numpy as np
import pytest
import safetensors.numpy

import devferry as dv
from checkpoint_files import flip
from devferry._command import main
from support import assert_same, ramp

INDEX = "model.safetensors.index.json"
NAMES = [f"model-0000{i}-of-00003.safetensors" for i in (1, 2, 3)]


def tree(step):
    embed = ramp(4, 5) + step
    layers = [ramp(50) + step, ramp(3) + step]
    return {"embed": embed, "layers": layers, "head": embed.T, "step": step, "notes": (None, "a")}


def step_in(folder):
    """Checks that the folder holds one whole `tree`."""
    loaded = dv.load(folder, framework="numpy")
    assert repr(loaded) == repr(tree(loaded["step"]))
    assert np.shares_memory(loaded["embed"], loaded["head"])
    return loaded["step"]


@pytest.fixture
def folder(tmp_path):
    dv.save(tmp_path / "model", tree(1), max_shard_size=100, metadata={"run": "a"})
    (tmp_path / "model" / "config.json").write_text("{}")
    return tmp_path / "model"


def test_the_layout_is_hugging_faces(folder):
    assert step_in(folder) == 1
    index = json.loads((folder / INDEX).read_text())
    assert index["metadata"]["total_size"] == 80 + 200 + 12
    assert index["weight_map"] == dict(zip(["embed", "layers.0", "layers.1"], NAMES, strict=True))
    assert_same(safetensors.numpy.load_file(folder / NAMES[1])["layers.0"], ramp(50) + 1)
    with dv.open(folder) as file:
        assert (list(file), file.metadata) == (
            ["embed", "layers.0", "layers.1", "head"],
            {"run": "a"},
        )


def test_a_later_save_keeps_other_files_and_leaves_no_old_shard(folder):
    dv.save(folder, tree(2), max_shard_size="0.1KB")
    assert (step_in(folder), sorted(os.listdir(folder))) == (2, ["config.json", *NAMES, INDEX])
    dv.save(folder / "model.safetensors", tree(3))
    assert step_in(folder) == 3
    dv.save(folder, tree(4), max_shard_size="1GiB")
    assert step_in(folder) == 4
    assert sorted(os.listdir(folder)) == ["config.json", "model-00001-of-00001.safetensors", INDEX]


@pytest.mark.parametrize("odd", [{}, {"step": 3}, ramp(3), [ramp(9)[:6], ramp(0)]], ids=repr)
def test_trees_with_few_arrays(odd, tmp_path):
    dv.save(tmp_path, odd, max_shard_size=1)
    assert repr(dv.load(tmp_path, framework="numpy")) == repr(odd)


def test_bad_arguments(tmp_path):
    for size, error in [(0, ValueError), ("5 gigs", ValueError), (1.5, TypeError)]:
        with pytest.raises(error, match=r"max_shard_size|not a size"):
            dv.save(tmp_path / "model", tree(1), max_shard_size=size)
    with pytest.raises(FileNotFoundError):
        dv.save(tmp_path / "missing" / "model", tree(1), max_shard_size=1)
    assert os.listdir(tmp_path) == []


def test_a_cancelled_save_changes_nothing(folder):
    def cancel(done, total):
        if done == total:
            raise KeyboardInterrupt

    before = {path: path.read_bytes() for path in folder.iterdir()}
    for where in (folder, folder.parent / "new"):
        with pytest.raises(KeyboardInterrupt):
            dv.save(where, tree(2), max_shard_size=100, progress=cancel)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert os.listdir(folder.parent) == ["model"]


# Ends a forked child just before its n-th change to a folder.
KILLER = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>
static int changes;
#define COUNTED(name, parameters, arguments) int name parameters { \
    const char* last = getenv("LAST_CHANGE"); \
    if (last && ++changes > atoi(last)) _exit(9); \
    return ((int (*) parameters)dlsym(RTLD_NEXT, #name)) arguments; }
COUNTED(renameat, (int a, const char* b, int c, const char* d), (a, b, c, d))
COUNTED(link, (const char* a, const char* b), (a, b))
COUNTED(unlink, (const char* a), (a))
"""
KILLED_SAVES = """
import itertools, os, shutil, sys
sys.path[:0] = sys.argv[2:]
import devferry as dv
from test_saving_shards import tree
for last in itertools.count():
    copy = shutil.copytree(sys.argv[1], f"{sys.argv[1]}-{last:03}")
    if os.fork() == 0:
        os.environ["LAST_CHANGE"] = str(last)
        dv.save(copy, tree(2), max_shard_size=100, durable=False)
        os._exit(0)
    if os.wait()[1] == 0:
        break
"""


@pytest.mark.parametrize("over_one_file", [False, True])
def test_a_kill_at_any_step_leaves_one_whole_model(over_one_file, folder, tmp_path):
    if over_one_file:
        for name in [*NAMES, INDEX]:
            (folder / name).unlink()
        dv.save(folder / "model.safetensors", tree(1))
    killer = tmp_path / "killer.so"
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", killer, "-ldl"]
    subprocess.run(compiler, input=KILLER, text=True, check=True)
    command = [sys.executable, "-c", KILLED_SAVES, folder, *sys.path]
    subprocess.run(command, env=os.environ | {"LD_PRELOAD": str(killer)}, check=True)
    copies = sorted(tmp_path.glob("model-*"))
    steps = [step_in(copy) for copy in copies]
    assert steps == sorted(steps)
    assert (steps.count(1), steps[-1]) == (5 if over_one_file else 4, 2)
    for copy in copies:
        dv.save(copy, tree(3), max_shard_size=100, durable=False)
        assert (step_in(copy), sorted(os.listdir(copy))) == (3, ["config.json", *NAMES, INDEX])


def test_readers_and_other_savers_see_only_whole_models(folder):
    def keep_saving(first):
        for step in range(first, first + 30):
            dv.save(folder, tree(step), max_shard_size=100, durable=False)

    savers = [threading.Thread(target=keep_saving, args=(first,)) for first in (100, 200)]
    for saver in savers:
        saver.start()
    while any(saver.is_alive() for saver in savers):
        try:
            step_in(folder)
        except dv.FormatError as error:
            assert "keeps being replaced" in str(error)
    assert step_in(folder) in (129, 229)


@pytest.mark.parametrize("way", ["export", "save"])
def test_a_replacement_between_two_shards_mixes_nothing(way, tmp_path, monkeypatch):
    url, memory = f"memory://{tmp_path}", fsspec.filesystem("memory")

    def write(step):
        if way == "save":
            dv.save(url, {"a": ramp(3) + step, "b": ramp(3) + step}, max_shard_size=12)
            return
        dv.save(tmp_path / "source", {"a": ramp(3) + step, "b": ramp(3) + step})
        assert main(["export", str(tmp_path / "source"), url, "--max-shard-size", "12"]) == 0

    def info(self, path):
        if "00002-of" in path:
            monkeypatch.undo()
            write(2)
            write(3)
        return real_info(self, path)

    write(1)
    real_info = type(memory).info
    monkeypatch.setattr(type(memory), "info", info)
    loaded = dv.load(url, verify=False)
    assert (loaded["a"][0].item(), loaded["b"][0].item()) == (3, 3)
    memory.rm(url, recursive=True)


def test_links_are_replaced_and_modes_are_kept(folder, tmp_path):
    (links := tmp_path / "links").mkdir()
    for path in folder.iterdir():
        path.chmod(0o600)
        (links / path.name).symlink_to(path)
    dv.save(links, tree(2), max_shard_size=100)
    assert (step_in(folder), step_in(links)) == (1, 2)
    assert {path.stat().st_mode & 0o777 for path in links.iterdir()} == {0o600}


def test_any_changed_byte_of_the_index_is_noticed(folder):
    for position in range((folder / INDEX).stat().st_size):
        for mask in (0x01, 0x20):
            flip(folder / INDEX, position, mask)
            with pytest.raises(dv.FormatError):
                dv.load(folder)
            flip(folder / INDEX, position, mask)


def test_an_index_may_be_reformatted(folder):
    index = json.loads((folder / INDEX).read_text())
    text = json.dumps(index, indent=2, sort_keys=True).replace("\n", "\r\n")
    (folder / INDEX).write_text(text + "\r\n", encoding="utf-8-sig", newline="")
    assert step_in(folder) == 1


def test_a_damaged_stale_or_missing_shard(folder, tmp_path):
    flip(folder / NAMES[1], -1)
    with pytest.raises(dv.FormatError, match=r"'layers\.0' is damaged"):
        dv.load(folder)
    dv.save(tmp_path / "other", tree(2), max_shard_size=100)
    shutil.copy(tmp_path / "other" / NAMES[1], folder)
    for verify in (True, False):
        with pytest.raises(dv.FormatError, match="not the one that was saved"):
            dv.load(folder, verify=verify)
    safetensors.numpy.save_file({"layers.0": ramp(2)}, folder / NAMES[1])
    with pytest.raises(dv.FormatError, match=r"has no checksums.*verify=False"):
        dv.load(folder)
    assert list(dv.load(folder, verify=False)) == ["embed", "layers.0", "layers.1"]
    (folder / NAMES[1]).unlink()
    with pytest.raises(dv.FormatError, match="is missing"):
        dv.load(folder)
