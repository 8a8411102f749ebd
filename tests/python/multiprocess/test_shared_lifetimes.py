"""Who holds shared memory, and that none is left over, however the processes end."""

import os
import pickle
import random
import re
import signal
import socket
import time
from pathlib import Path

import google_crc32c
import numpy as np
import pytest

import devferry as dv
from other_process import MIB, OtherProcess, descriptor_count, eventually, segments, shared_bytes
from support import assert_same, ramp, run_python

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
NOBODY = 65534


@pytest.fixture
def owner():
    with OtherProcess() as process:
        yield process


@pytest.fixture
def receiver():
    with OtherProcess() as process:
        yield process


def pickled_by(process, expression):
    """A pickle of a handle that `process` has dropped. This process does not load it."""
    return process(f"pickle.dumps(dv.share({expression}))")


def addresses_of(pid):
    links = {
        os.path.realpath(path).rpartition("/")[2] for path in Path(f"/proc/{pid}/fd").iterdir()
    }
    rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()[1:]]
    return [row[7] for row in rows if f"socket:[{row[6]}]" in links and len(row) > 7]


def test_each_pickle_holds_the_memory_until_it_is_loaded(owner):
    first, second = owner("h = dv.share(np.arange(3)); [pickle.dumps(h) for _ in range(2)]")
    owner("del h; dv.Device('cpu').trim()")
    assert pickle.loads(first).open().tolist() == [0, 1, 2]
    assert pickle.loads(second).open().tolist() == [0, 1, 2]
    with pytest.raises(dv.DeviceError, match=r"is gone.*loaded before"):
        pickle.loads(second).open()
    assert owner("dv.Device('cpu').trim(); 0") == shared_bytes(owner.pid)


def test_a_kept_handle_serves_one_pickle_many_times_until_it_is_closed(owner):
    pickled, unloaded = owner("h = dv.share(np.arange(3)); pickle.dumps(h), pickle.dumps(h)")
    assert [pickle.loads(pickled).open()[2] for _ in range(3)] == [2, 2, 2]
    owner("h.close(); dv.Device('cpu').trim()")
    assert shared_bytes(owner.pid) == 0
    owner("other = dv.share(np.arange(3) + 5)")
    for stale in (pickled, unloaded):
        with pytest.raises(dv.DeviceError, match="has closed the handle"):
            pickle.loads(stale).open()


def test_a_senders_own_copy_of_a_handle_serves_a_broadcast(owner):
    pickled = owner("p = pickle.dumps(dv.share(np.arange(3))); h = pickle.loads(p); p")
    assert [pickle.loads(pickled).open()[2] for _ in range(2)] == [2, 2]


def test_batches_of_varying_size_share_a_few_blocks():
    pool, sizes = dv.Pool("cpu", shareable=True), random.Random(0)
    for _ in range(500):
        pool(sizes.randrange(1, 4 * MIB))
    assert pool.held_bytes < 4 * 4 * MIB


def test_a_loaded_handle_outlives_its_sender_and_an_unloaded_one_says_why_not(owner):
    loaded, unloaded = pickle.loads(pickled_by(owner, "np.arange(3)")), pickled_by(owner, "None")
    owner.kill()
    assert loaded.open().tolist() == [0, 1, 2]
    late = pickle.loads(unloaded)  # An error here would break a pool of workers.
    assert repr(late) == "<devferry.Shared: out of reach>"
    with pytest.raises(dv.DeviceError, match=f"process {owner.pid}, which sent it, ended"):
        late.open()


def test_a_handle_that_is_only_passed_on_or_dropped_holds_nothing_afterwards(owner, receiver):
    owner("pool = dv.Pool('cpu', shareable=True)")
    receiver("a = handle.open(); del handle", handle=owner("dv.share(pool(MIB))"))
    owner("dv.share(pool(MIB))")
    assert eventually(lambda: owner("pool.active_bytes") == MIB)
    receiver("del a")
    assert eventually(lambda: owner("pool.active_bytes") == 0)


def test_a_block_that_comes_back_to_its_owner_is_held_again(receiver):
    pool = dv.Pool("cpu", shareable=True)
    receiver("None", handle=dv.share(dv.to_device(ramp(1000), allocator=pool)))
    assert pool.active_bytes > 0
    array = receiver("handle").open()
    receiver.kill()
    dv.zeros(1000, "i4", allocator=pool)
    pool.trim()
    assert_same(array, ramp(1000))
    del array
    assert pool.active_bytes == 0


def test_idle_processes_give_the_memory_back_by_themselves(owner, receiver):
    receiver("a = pickle.loads(p).open()", p=pickled_by(owner, "np.ones(8 * MIB, 'u1')"))
    assert shared_bytes(owner.pid) >= 8 * MIB
    receiver("del a")
    assert eventually(lambda: not segments(owner.pid) and not segments(receiver.pid))
    assert "memfd:devferry" not in Path(f"/proc/{receiver.pid}/maps").read_text()


@pytest.mark.parametrize("ending", ["kill", "del pool, arrays"])
def test_a_survivor_keeps_only_the_blocks_that_it_holds(owner, receiver, ending):
    owner("pool = dv.Pool('cpu', shareable=True)")
    owner("arrays = [dv.to_device(np.full(4 * MIB, i, 'u1'), allocator=pool) for i in range(6)]")
    receiver("a = pickle.loads(p).open()", p=pickled_by(owner, "arrays[1]"))
    with OtherProcess() as third:
        third("a = pickle.loads(p).open()", p=pickled_by(owner, "arrays[4]"))
        owner.kill() if ending == "kill" else owner(ending)
        assert eventually(lambda: shared_bytes(receiver.pid) == 8 * MIB)
        assert third("bool((a.get() == 4).all())")
    assert eventually(lambda: shared_bytes(receiver.pid) == 4 * MIB)
    assert receiver("bool((a.get() == 1).all())")
    receiver("del a")
    assert segments(receiver.pid) == {}


PRODUCE = """
    import itertools
    with open(path, "wb", buffering=0) as pipe:
        for number in itertools.count(1):
            pipe.write(pickle.dumps((number, dv.share(np.full(5000 + number % 3 * 9000, number)))))
"""
CONSUME = """
    import collections
    kept, count = collections.deque(maxlen=5), 0
    with open(path, "rb") as pipe:
        while pipe.peek(1):
            number, handle = pickle.load(pipe)
            try:
                kept.append((number, handle.open()))
            except dv.DeviceError as error:
                assert "ended" in str(error)
            count += 1
            assert all((array == number).all() for number, array in kept)
    del handle
    count
"""


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("victims", ["owner", "receiver", "both"])
def test_a_kill_at_any_moment(owner, receiver, tmp_path, victims, seed):
    os.mkfifo(tmp_path / "pipe")
    pickle.loads(pickled_by(owner, "None"))
    (address,) = set(addresses_of(owner.pid))
    owner.start(PRODUCE, path=tmp_path / "pipe")
    receiver.start(CONSUME, path=tmp_path / "pipe")
    assert eventually(lambda: "memfd" in Path(f"/proc/{receiver.pid}/maps").read_text())
    for process in (owner, receiver):  # A file with a name could outlast them.
        maps = Path(f"/proc/{process.pid}/maps").read_text()
        assert set(re.findall(r" rw-s .* (/\S+)", maps)) == {"/memfd:devferry"}
    time.sleep(random.Random(f"{victims}{seed}").uniform(0.01, 0.05))
    if victims != "owner":
        receiver.kill()
    if victims != "receiver":
        owner.kill()

    if victims == "owner":
        assert receiver.result() > 0
        assert eventually(lambda: shared_bytes(receiver.pid) < MIB)
        assert receiver("all((array == number).all() for number, array in kept)")
        receiver("kept.clear()")
        assert segments(receiver.pid) == {}
    elif victims == "receiver":
        with pytest.raises(BrokenPipeError):
            owner.result()
        assert owner("dv.share(np.arange(3))").open().tolist() == [0, 1, 2]
        owner.kill()
    assert address not in Path("/proc/net/unix").read_text()


def test_a_sender_that_dies_in_the_middle_of_a_call_ends_it(owner, receiver):
    pickled = pickled_by(owner, "np.arange(3)")
    owner.stop()
    receiver("None")
    before = descriptor_count(receiver.pid)
    receiver.start("pickle.loads(pickled).open()", pickled=pickled)
    assert eventually(lambda: descriptor_count(receiver.pid) > before)
    owner.kill()
    with pytest.raises(dv.DeviceError, match="ended"):
        receiver.result()


def test_waiting_for_a_stopped_sender_can_be_interrupted_and_tried_again(owner, receiver):
    pickled = pickled_by(owner, "np.arange(3)")
    owner.stop()
    with pytest.raises(ZeroDivisionError):
        receiver(
            """
            import signal
            signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            pickle.loads(pickled)
            """,
            pickled=pickled,
        )
    os.kill(owner.pid, signal.SIGCONT)
    assert receiver("pickle.loads(pickled).open().tolist()") == [0, 1, 2]


def test_a_sender_that_keeps_the_gil_still_answers(owner):
    pickled = pickled_by(owner, "np.arange(3)")
    owner.start("import ctypes; ctypes.PyDLL(None).sleep(600)")
    time.sleep(0.05)
    assert pickle.loads(pickled).open().tolist() == [0, 1, 2]


@pytest.mark.parametrize("descriptors", ["to spare", "used up"])
def test_a_forked_child_holds_what_it_inherits(descriptors):
    printed = run_python(
        """
        import resource
        pool = dv.Pool("cpu", shareable=True)
        array = dv.to_device(np.arange(5000), allocator=pool)
        reader, writer = os.pipe()
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        if sys.argv[1] == "used up":
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        child = os.fork()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        if child == 0:
            os.read(reader, 1)
            own = dv.zeros(5000, "i8", allocator=pool)
            print((array.get() == np.arange(5000)).all(), flush=True)
            os._exit(0)
        del array
        kept = dv.to_device(np.ones(5000, "i8"), allocator=pool)
        pool.trim()
        os.write(writer, b"x")
        os.wait()
        print(kept.get().all(), pool.active_bytes // 40000)
        """,
        descriptors,
    )
    assert printed.split() == ["True", "True", "1"]


def test_a_fork_leaves_the_holds_of_a_process_that_only_passes_handles_on(owner, receiver):
    owner("pool = dv.Pool('cpu', shareable=True)")
    first = pickled_by(owner, "dv.to_device(np.arange(3), allocator=pool)")
    second = receiver("pickle.dumps(pickle.loads(first))", first=first)
    receiver("if os.fork() == 0: os._exit(0)\nos.wait()")
    owner("other = dv.zeros(3, 'i8', allocator=pool)")
    assert pickle.loads(second).open().get().tolist() == [0, 1, 2]


def test_a_forked_child_keeps_only_what_it_has_inherited(owner):
    owner("pool = dv.Pool('cpu', shareable=True); small = pool(MIB)")
    child = owner("import time\nif (child := os.fork()) == 0: time.sleep(60); os._exit(0)\nchild")
    try:
        owner("large = pool(8 * MIB)")
        assert shared_bytes(child) == 9 * MIB
        owner.kill()
        assert eventually(lambda: shared_bytes(child) == MIB)
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_forked_child_does_not_stand_in_for_its_dead_parent(owner):
    pickled = pickled_by(owner, "np.arange(3)")
    child = owner("import time\nif (child := os.fork()) == 0: time.sleep(60); os._exit(0)\nchild")
    try:
        assert eventually(lambda: segments(child) == {})
        owner.kill()
        with pytest.raises(dv.DeviceError, match="ended"):
            pickle.loads(pickled).open()
    finally:
        os.kill(child, signal.SIGKILL)


def with_token(handle, change):
    rebuild, (*fields, token) = handle.__reduce__()
    return rebuild(*fields, change(token))


def test_a_damaged_handle_is_refused():
    with dv.share(ramp(3)) as handle:
        size = len(handle.__reduce__()[1][-1])
        for at in range(size):
            for change in (
                lambda token, at=at: token[:at],
                lambda token, at=at: token[:at] + bytes([token[at] ^ 4]) + token[at + 1 :],
            ):
                with pytest.raises(dv.FormatError, match="damaged"):
                    with_token(handle, change).open()


def test_another_machines_handle_is_refused_and_can_be_passed_on():
    here = Path("/proc/sys/kernel/random/boot_id").read_bytes()

    def moved(token, source, target):
        fields = token[8:].replace(source, target)
        return google_crc32c.value(fields).to_bytes(8, "little") + fields

    with dv.share(ramp(3)) as handle:
        foreign = with_token(handle, lambda token: moved(token, here, here[::-1]))
        with pytest.raises(dv.DeviceError, match=r"another machine.*pack"):
            foreign.open()
        back = with_token(foreign, lambda token: moved(token, here[::-1], here))
        assert_same(back.open(), ramp(3))


def test_an_overwritten_description_is_refused(owner):
    pickled = pickled_by(owner, "'needle'")
    owner("""
        import glob, mmap
        (path,) = [p for p in glob.glob('/proc/self/fd/*') if 'memfd' in os.path.realpath(p)]
        with open(path, 'r+b') as file, mmap.mmap(file.fileno(), 4096) as memory:
            memory[memory.find(b'needle')] = 0
    """)
    with pytest.raises(dv.FormatError, match="overwritten"):
        pickle.loads(pickled).open()


@needs_root
def test_another_users_process_is_refused(owner, receiver):
    pickled = owner("h = dv.share(np.arange(3)); pickle.dumps(h)")
    receiver(f"import socket; os.setuid({NOBODY})")
    with pytest.raises(dv.DeviceError, match="another user"):
        receiver("pickle.loads(pickled).open()", pickled=pickled)

    # The sender does not rely on the receiver's own check.
    ask = """
        import socket
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as call:
            call.connect(address.replace("@", "\\0"))
            try:
                call.send(claim)
                descriptors = socket.recv_fds(call, 4096, 4)[1]
            except ConnectionError:
                descriptors = []
        len(descriptors)
    """
    words = {"address": addresses_of(owner.pid)[0], "claim": owner("h.__reduce__()[1][-1][-16:]")}
    assert (receiver(ask, **words), owner(ask, **words)) == (0, 1)


@needs_root
def test_another_user_at_a_dead_senders_address_is_told_nothing(owner, receiver):
    pickled, (address,) = pickled_by(owner, "np.arange(3)"), addresses_of(owner.pid)
    owner.kill()
    receiver(
        f"""
        import socket
        os.setuid({NOBODY})
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        listener.bind(address.replace("@", "\\0"))
        listener.listen()
        """,
        address=address,
    )
    with pytest.raises(dv.DeviceError, match="ended"):
        pickle.loads(pickled).open()
    assert receiver("listener.accept()[0].recv(100)") == b""


def test_processes_that_cannot_be_traced_share_without_a_port(owner, receiver):
    for process in (owner, receiver):
        process("import socket; dv.share(np.arange(3)).open()")  # Nobody cannot read modules.
        process(f"import ctypes; os.geteuid() or os.setuid({NOBODY})")
        assert process("ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)") == 0  # PR_SET_DUMPABLE
    pickled = pickled_by(owner, "np.arange(3)")
    assert receiver("pickle.loads(pickled).open(readonly=True)[2]", pickled=pickled) == 2
    families = owner("""
        import socket, stat
        def is_socket(number):
            try:
                return stat.S_ISSOCK(os.fstat(number).st_mode)
            except OSError:
                return False
        {socket.socket(fileno=os.dup(n)).family for n in list(filter(is_socket, range(3, 99)))}
    """)
    assert families == {socket.AF_UNIX}


def test_exhausted_memory_is_an_error():
    meminfo = Path("/proc/meminfo").read_text()
    total = sum(int(n) for n in re.findall(r"(?:Mem|Swap)Total: +(\d+)", meminfo)) * 1024
    pool = dv.Pool("cpu", shareable=True)
    with pytest.raises(dv.OutOfMemoryError, match="to spare"):
        pool(total - MIB)
    assert (pool.active_bytes, pool.held_bytes, pool(8).nbytes) == (0, 0, 8)


@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_FSIZE"])
def test_a_limit_of_the_process_is_an_error(owner, limit):
    owner(f"""
        import resource
        pool = dv.Pool('cpu', shareable=True)
        used = int(open('/proc/self/statm').read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.{limit}, (32 * MIB + used * ({limit!r} == 'RLIMIT_AS'), -1))
    """)
    with pytest.raises(dv.OutOfMemoryError):
        owner("pool(48 * MIB)")
    assert owner("pool(MIB).nbytes") == MIB


def test_a_receiver_without_descriptors_can_try_again(owner, receiver):
    receiver("import resource; limits = resource.getrlimit(resource.RLIMIT_NOFILE)")
    for spare in range(3):
        limit = descriptor_count(receiver.pid) + spare
        receiver(f"resource.setrlimit(resource.RLIMIT_NOFILE, ({limit}, limits[1]))")
        with pytest.raises(dv.DeviceError, match="ulimit -n"):
            receiver("h = pickle.loads(p); h.open()", p=pickled_by(owner, "np.arange(3)"))
        receiver("resource.setrlimit(resource.RLIMIT_NOFILE, limits)")
        assert receiver("h.open().tolist()") == [0, 1, 2]
        receiver("del h; dv.Device('cpu').trim()")


@pytest.mark.parametrize("nbytes", [64, pytest.param(MIB // 2, marks=pytest.mark.slow)])
def test_ten_thousand_arrays_with_256_descriptors(owner, receiver, nbytes):
    for process in (owner, receiver):
        process("import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))")
    pickled = owner(f"pickle.dumps([dv.share(np.full({nbytes} // 8, i)) for i in range(10_000)])")
    receiver("arrays = [handle.open() for handle in pickle.loads(pickled)]", pickled=pickled)
    assert max(descriptor_count(owner.pid), descriptor_count(receiver.pid)) < 20
    owner.kill()
    arrays = receiver("dv.share(arrays)").open()
    assert [array[-1] for array in arrays] == list(range(10_000))


def test_a_tree_may_lie_in_many_segments(owner):
    owner("pools = [dv.Pool('cpu', shareable=True) for _ in range(70)]")
    handle = owner("dv.share([dv.to_device([i], allocator=p) for i, p in enumerate(pools)])")
    assert [array.item() for array in handle.open()] == list(range(70))
    before = len(segments())
    del handle
    assert len(segments()) <= before - 70 + 32


@pytest.mark.parametrize("count", [4000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_memory_and_descriptors_stay_flat(owner, receiver, tmp_path, count):
    def usage(process):
        private = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        return np.array(
            [descriptor_count(process.pid), shared_bytes(process.pid), int(private[1]) * 1024]
        )

    def hand_off(count):
        owner.start(f"for i in range({count}): pipe.send(dv.share(np.full(999, i))); pipe.recv()")
        receiver(f"for i in range({count}): assert pipe.recv().open()[-1] == i; pipe.send(0)")
        owner.result()
        return usage(owner), usage(receiver)

    path = str(tmp_path / "socket")
    owner(f"from multiprocessing.connection import Listener; listener = Listener({path!r})")
    receiver(f"from multiprocessing.connection import Client; pipe = Client({path!r})")
    owner("pipe = listener.accept()")
    for before, after in zip(hand_off(500), hand_off(count), strict=True):
        assert (after - before <= [0, 64 << 10, 256 << 10]).all()
