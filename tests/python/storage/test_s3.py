"""Checkpoints on S3, through s3fs and a real server."""

import secrets
import threading

import fsspec
import numpy as np
import pytest
import s3fs

import devferry as dv
from devferry._command import main
from s3_server import Proxy, client_environment, s3_server
from support import assert_same, noise, ramp, run_python
from thread_ranks import cut, on_ranks, save_cut, try_save

MIB = 1 << 20
# The second array straddles parts, at an offset that is no multiple of a block.
LARGE = {"a": noise(MIB + 3), "b": noise((18, MIB // 4), "f4", seed=1), "step": 7}
OLD = {"old": ramp(5)}


@pytest.fixture(scope="module")
def proxy():
    with s3_server() as port, Proxy(port) as proxy, pytest.MonkeyPatch.context() as patch:
        for name, value in client_environment(proxy.server_port).items():
            patch.delenv(name) if value is None else patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "s3", {})
        patch.setattr(s3fs.S3FileSystem, "retries", 2)
        s3fs.S3FileSystem.clear_instance_cache()
        yield proxy
        s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def fs(proxy):
    yield s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
    proxy.fault = lambda request: None


@pytest.fixture
def bucket(fs):
    name = f"bucket-{secrets.token_hex(4)}"
    fs.mkdir(name)
    return name


@pytest.fixture
def url(bucket):
    return f"s3://{bucket}/run/state.safetensors"


def assert_holds(url, tree):
    loaded = dv.load(url, framework="numpy")
    assert loaded.keys() == tree.keys()
    for name, value in tree.items():
        assert_same(np.asarray(loaded[name]), np.asarray(value))


def is_data_read(request):
    return request.command == "GET" and "=0-" not in request.headers.get("Range", "=0-")


@pytest.mark.parametrize("tree", [OLD, LARGE], ids=["one part", "several parts"])
def test_an_object_is_the_same_as_a_local_file(tree, url, fs, tmp_path):
    dv.save(url, tree)
    dv.save(tmp_path / "local", tree)
    assert fs.cat_file(url) == (tmp_path / "local").read_bytes()
    assert_holds(url, tree)


def test_every_reader_takes_a_url(url, device):
    dv.save(url, LARGE | {"b": dv.to_device(LARGE["b"], device=device)})
    target = {"a": np.zeros(MIB + 3, "u1"), "b": dv.empty((18, MIB // 4), "f4", device=device)}
    assert dv.load_into(url, target | {"step": 0})["step"] == 7
    assert_same(target["b"], LARGE["b"])
    with dv.open(fsspec.open(url)) as file:
        assert_same(file["b"][::5, 7].read(), LARGE["b"][::5, 7])
    assert main(["verify", url]) == 0
    assert main(["export", url, url + ".plain", "--select", "a"]) == 0
    assert_holds(url + ".plain", {"a": LARGE["a"]})
    with pytest.raises(ValueError, match="local file"):
        dv.load(url, mmap=True)


def test_parts_and_ranges_are_in_flight_together(url, proxy):
    for is_wanted, work in [
        (lambda request: "partNumber" in request.path, lambda: dv.save(url, LARGE)),
        (is_data_read, lambda: dv.load(url)),
    ]:
        barrier, tickets = threading.Barrier(2, timeout=30), [1, 2]

        def make_two_meet(request, is_wanted=is_wanted, barrier=barrier, tickets=tickets):
            if is_wanted(request) and tickets and tickets.pop():
                barrier.wait()

        proxy.fault = make_two_meet
        work()
        assert (tickets, barrier.broken) == ([], False)


def test_a_selection_fetches_little_else(url, proxy):
    dv.save(url, LARGE)
    ranges = []
    proxy.fault = lambda request: ranges.append(request.headers.get("Range", "bytes=0-0"))
    assert_same(dv.load(url, select="a")["a"], LARGE["a"])
    ends = [one.removeprefix("bytes=").split("-") for one in ranges]
    assert sum(int(last) - int(first) for first, last in ends) < 2 * MIB


@pytest.mark.parametrize(
    "is_hit",
    [
        lambda request: "partNumber=1&" in request.path + "&",
        lambda request: "partNumber=3" in request.path,
        lambda request: request.command == "POST" and "uploadId" in request.path,
        lambda request: request.command == "POST" and request.path.endswith("uploads"),
    ],
    ids=["header", "last part", "completion", "start"],
)
def test_a_dropped_connection_leaves_the_old_object_and_no_upload(is_hit, url, bucket, fs, proxy):
    dv.save(url, OLD)
    proxy.fault = lambda request: "drop" if is_hit(request) else None
    with pytest.raises(OSError, match=f"cannot save '{url}'"):
        dv.save(url, LARGE)
    assert_holds(url, OLD)
    assert fs.list_multipart_uploads(bucket) == []


def test_a_cancelled_save_leaves_the_old_object_and_no_upload(url, bucket, fs):
    def cancel(done, total):
        if done == total:
            assert len(fs.list_multipart_uploads(bucket)) == 1
            assert_holds(url, OLD)
            raise KeyboardInterrupt

    dv.save(url, OLD)
    with pytest.raises(KeyboardInterrupt):
        dv.save(url, LARGE, progress=cancel)
    assert_holds(url, OLD)
    assert fs.list_multipart_uploads(bucket) == []


@pytest.mark.parametrize("fault", ["drop", "cut", "shorten"])
def test_a_failed_read_is_an_error_even_without_checksums(fault, url, proxy):
    dv.save(url, LARGE)
    proxy.fault = lambda request: fault if is_data_read(request) else None
    with pytest.raises(OSError, match=f"cannot read '{url}'"):
        dv.load(url, verify=False)


def test_a_passing_fault_is_retried(url, proxy):
    faults = {"PUT": ["drop"], "GET": ["cut"]}
    proxy.fault = lambda request: (faults.get(request.command) or [None]).pop()
    dv.save(url, LARGE)
    assert_holds(url, LARGE)
    assert not any(faults.values())


def test_a_changed_byte(url, fs):
    dv.save(url, LARGE)
    data = bytearray(fs.cat_file(url))
    data[10 * MIB] ^= 1
    fs.pipe_file(url, bytes(data))
    with pytest.raises(dv.FormatError, match="tensor 'b' is damaged"):
        dv.load(url)


def test_an_object_that_is_replaced_while_open(url):
    dv.save(url, OLD)
    with dv.open(url, verify=False) as file:
        dv.save(url, {"old": -ramp(5)})
        with pytest.raises(dv.FormatError, match="replaced since it was opened"):
            file["old"].read()


def test_missing_things(url, bucket):
    with pytest.raises(FileNotFoundError, match=url):
        dv.load(url)
    with pytest.raises(FileNotFoundError, match=f"{bucket}-other"):
        dv.save(f"s3://{bucket}-other/model", OLD, max_shard_size=10)


def test_shards_are_replaced_whole_or_not_at_all(bucket, fs, proxy):
    folder = f"s3://{bucket}/model"
    trees = [{"x": ramp(9) + i, "y": ramp(9) - i, "step": i} for i in range(3)]
    fs.pipe_file(f"{folder}/config.json", b"{}")
    dv.save(folder, trees[0], max_shard_size=36)
    before = fs.ls(folder)
    for name in ("00002-of", "index.json"):
        proxy.fault = lambda one, name=name: (
            "drop" if one.command == "PUT" and name in one.path else None
        )
        with pytest.raises(OSError, match="cannot save"):
            dv.save(folder, trees[1], max_shard_size=36)
        assert_holds(folder, trees[0])
        assert fs.ls(folder) == before

    # The index is replaced although the save seems to fail, so its shards must stay.
    proxy.fault = lambda one: (
        "lose the reply" if one.command == "PUT" and "index" in one.path else None
    )
    with pytest.raises(OSError, match="cannot save"):
        dv.save(folder, trees[1], max_shard_size=36)
    assert_holds(folder, trees[1])

    proxy.fault = lambda request: None
    dv.save(folder, trees[2], max_shard_size=36)
    assert_holds(folder, trees[2])
    assert len(fs.ls(folder)) == len(before) == 4


@pytest.mark.slow
def test_memory_stays_bounded(url):
    code = """
        import s3fs
        peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
        tree = {str(i): np.full(64 << 20, i + 1, "u1") for i in range(12)}
        before = peak()
        dv.save(sys.argv[1], tree)
        dv.load_into(sys.argv[1], tree)
        print(peak() - before)
    """
    assert int(run_python(code, url)) < 256


def test_a_manager_of_several_ranks(bucket, fs):
    def work(group):
        with dv.CheckpointManager(f"s3://{bucket}/run", keep=2, group=group) as manager:
            for step in (1, 2, 3):
                manager.save(step, {"b": cut(LARGE["b"][step:], group.rank, 2, axis=1)})
        return manager.steps()

    fs.pipe(f"{bucket}/run/step-00000009/rank-00000-of-00001.0123456789ab.safetensors", b"litter")
    assert on_ranks(2, work) == [[2, 3]] * 2
    assert len(fs.find(bucket)) == 6
    assert_holds(dv.CheckpointManager(f"s3://{bucket}/run").path(3), {"b": LARGE["b"][3:]})


@pytest.mark.parametrize("refused", ["rank-00001", "devferry.sharded.json"])
def test_ranks_keep_the_old_checkpoint_if_a_file_cannot_be_sent(refused, bucket, fs, proxy):
    url = f"s3://{bucket}/run"
    save_cut(url, 2, w=ramp(6))
    proxy.fault = lambda request: (
        "drop" if request.command == "PUT" and refused in request.path else None
    )
    errors = try_save(url, [{"w": cut(ramp(8), rank, 2)} for rank in range(2)])
    assert [isinstance(error, OSError) for error in errors] == [True, True]
    assert len(fs.find(bucket)) == 3
    assert_holds(url, {"w": ramp(6)})
