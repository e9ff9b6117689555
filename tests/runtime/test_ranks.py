"""Starting and watching ranks, with stand-ins for what only NCCL and a GPU do."""

import itertools
import queue
import signal
import socket
import sys
import time
from datetime import timedelta
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist

from tests.support.processes import Job, free_port, torchrun
from trainer.core.errors import BadInput, CommunicationError
from trainer.runtime import group
from trainer.runtime.group import WatchedGroup
from trainer.runtime.watchdog import StallWatchdog, collectives_started

CPU, MINUTE = torch.device("cpu"), timedelta(minutes=1)
NCCL_ERROR = """NCCL error in: NCCLUtils.cpp:94, invalid usage (run with NCCL_DEBUG=WARN for details)
ncclInvalidUsage: This usually reflects invalid usage of NCCL library.
Last error:
Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000
Exception raised from create at NCCLUtils.cpp:94 (most recent call first):
frame #0: c10::Error::Error"""
STORE = """
import socket, time, torch.distributed as dist
listener = socket.create_server(("127.0.0.1", {port}))
store = dist.TCPStore("127.0.0.1", {port}, is_master=True, master_listen_fd=listener.detach())
time.sleep(120)
"""


@pytest.fixture
def store(monkeypatch):
    """This process is the first of two ranks. The second is a stand-in, and the process groups have only the first."""
    launchers, default = dist.HashStore(), dist.HashStore()
    launchers.set("trainer/0/0/gpu/1", "")
    launchers.set("trainer/0/0/started/1", "")
    start = dist.init_process_group

    def start_alone(backend, timeout, **_):
        start("gloo", store=default, rank=0, world_size=1, timeout=timeout)
        dist.distributed_c10d._get_default_store().set("trainer/0/0/gloo/1", "")

    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(dist, "rendezvous", lambda *_, **__: iter([(launchers, 0, 2)]))
    monkeypatch.setattr(dist, "init_process_group", start_alone)
    monkeypatch.setattr(group, "PROBE_SECONDS", 0.5)
    monkeypatch.setattr(group, "_runs", itertools.repeat(0))
    monkeypatch.setattr(group.atexit, "register", lambda _: None)
    monkeypatch.setattr(WatchedGroup, "gather", lambda _, own: [own] * 2)
    yield launchers
    group._disconnect()


def join(timeout_s=60, device="cpu"):
    WatchedGroup(device, timeout_s).watchdog.stop()


def test_a_slow_start_is_not_taken_for_a_broken_link(store, monkeypatch):
    monkeypatch.setattr(dist, "broadcast", lambda *_, **__: time.sleep(0.8))
    join()
    assert dist.is_initialized()


@pytest.mark.parametrize("slow", ["init_process_group", "broadcast"])
def test_an_endless_start_is_taken_for_a_broken_link(store, monkeypatch, slow):
    monkeypatch.setattr(dist, slow, lambda *_, **__: time.sleep(600))
    monkeypatch.setattr(WatchedGroup, "_start_seconds", 0.3)
    with pytest.raises(CommunicationError, match=r"starting the process group on rank 0 did not end.*\n.*timeout_s"):
        join()


def test_nccls_cause_is_shown(store, monkeypatch):
    def fail(*_, **__):
        raise dist.DistBackendError(NCCL_ERROR)

    monkeypatch.setattr(dist, "broadcast", fail)
    with pytest.raises(CommunicationError, match=r"Duplicate GPU detected .* device 1000\)\.\nCheck"):
        join()


@pytest.mark.parametrize(("other", "refused"), [("GPU-a of {}", True), ("GPU-b of {}", False), ("GPU-a of far", False)])
def test_two_ranks_on_one_gpu_are_refused(store, monkeypatch, other, refused):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="a"))
    store.set("trainer/0/0/gpu/1", other.format(socket.gethostname()))
    # Ranks that are let through go on to use the GPU, which fails here.
    with pytest.raises(
        BadInput if refused else CommunicationError, match="0 and 1 would share" if refused else "start"
    ):
        join(device="cuda")


def test_a_wrong_interface_for_gloo_is_named_at_the_start(store, monkeypatch):
    monkeypatch.setattr(dist, "broadcast", lambda *_, **__: monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0"))
    with pytest.raises(CommunicationError, match=r"gloo on rank 0 failed .*absent0.*\nSet GLOO_SOCKET_IFNAME"):
        join()


@pytest.mark.parametrize(("ours", "minutes"), [(True, 7), (False, 2)])
def test_our_default_group_takes_a_later_runs_timeout_and_the_callers_does_not(store, monkeypatch, ours, minutes):
    join() if ours else dist.init_process_group("gloo", timeout=2 * MINUTE)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(group, "_check_sum", lambda *_: None)
    join(timeout_s=6 * 60)
    assert dist.group.WORLD._get_backend(CPU).options._timeout == minutes * MINUTE


def test_the_collectives_of_any_group_are_counted(store):
    join()
    another, before = dist.new_group(), collectives_started()
    dist.all_reduce(torch.zeros(1), group=another)
    assert collectives_started() == before + 1


@pytest.mark.parametrize(
    ("cpus", "threads"),
    [
        ([range(0, 8), range(8, 16), range(16, 24), range(24, 32)], 8),  # as srun binds them
        ([range(0, 16), range(0, 16), range(16, 32), range(16, 32)], 8),  # by socket
        ([range(0, 32)] * 4, 8),
        ([range(0, 128)] * 4, 16),  # two CPUs on a core count once
    ],
)
def test_cpus_are_divided_among_the_ranks_once(monkeypatch, cpus, threads):
    taken = []
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(cpus[0]))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(torch, "set_num_threads", taken.append)
    monkeypatch.setattr(
        WatchedGroup, "gather", lambda _, own: [own] * 4 if isinstance(own, str) else list(map(set, cpus))
    )
    WatchedGroup("cpu", 60)
    assert taken == [threads]


@pytest.mark.parametrize("data_arrives", [True, False])
def test_a_slow_download_is_not_a_stall_but_a_dead_one_is(monkeypatch, data_arrives):
    ended, store = [], dist.HashStore()
    monkeypatch.setattr(StallWatchdog, "_end_run", lambda self, what, place: ended.append(what))
    store.set("1", f"{collectives_started() + 1} 0")  # the other machine has its files, and waits
    interface = "eth0" if data_arrives else "lo"  # on which the ranks of one machine talk all the time
    counters = ({interface: SimpleNamespace(bytes_recv=number * 10**7)} for number in itertools.count())
    monkeypatch.setattr(psutil, "net_io_counters", lambda pernic: next(counters))
    watchdog = StallWatchdog(store, 0, 2, timeout_s=0.8)
    time.sleep(1.5)
    watchdog.stop()
    assert set(ended) == (set() if data_arrives else {"rank 0 stalled: nothing moved"})


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL], ids=["silent", "closed"])
def test_a_rank_does_not_wait_for_ever_for_a_first_machine_that_is_lost(monkeypatch, number):
    port, ended = free_port(), queue.Queue()
    first = Job([sys.executable, "-c", STORE.format(port=port)])
    store = dist.TCPStore("127.0.0.1", port, timeout=MINUTE)
    monkeypatch.setattr("trainer.runtime.watchdog.GRACE_SECONDS", 0)
    monkeypatch.setattr("trainer.runtime.reports.exit_with", ended.put)
    first.process.send_signal(number)
    watchdog = StallWatchdog(store, 1, 2, timeout_s=0.4)
    try:
        error = ended.get(timeout=30)
        assert "the first machine has not answered" in str(error) and error.status == 1
    finally:
        first.kill()
        first.wait()
        watchdog.stop()


THREADS_AT_EXIT = """
import atexit, pathlib
from trainer.runtime.group import WatchedGroup

def gloo_threads():
    return sum("gloo" in path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm"))

atexit.register(lambda: print(f"<{gloo_threads()} at exit>"))  # the first to be registered runs last
WatchedGroup("cpu", 60).watchdog.stop()
assert gloo_threads()
"""


def test_gloos_threads_end_before_python_does(tmp_path):
    """One that frees a tensor while Python shuts down aborts the process."""
    (tmp_path / "rank.py").write_text(THREADS_AT_EXIT)
    job = Job([*torchrun("--nproc-per-node=2"), tmp_path / "rank.py"]).succeed()
    assert job.stdout.count("<0 at exit>") == 2, job.output
