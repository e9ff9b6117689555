"""Starts one process per GPU. It retries with a leaner plan after an OOM, or with NCCL peer-to-peer off after a hang.

It does not use torchrun, which cannot tell the rank that failed first from those that only lost contact with it.
"""

import ctypes
import json
import os
import signal
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import Popen
from tempfile import TemporaryDirectory
from types import FrameType

from torch.distributed import TCPStore

from trainer.config import Config
from trainer.core import terminal
from trainer.core.errors import BadInput, CommunicationError, GpuOutOfMemory, Stopped, TrainerError, first_line
from trainer.planner.layouts import can_be_leaner
from trainer.runtime import cards, reports, setup

PR_SET_PDEATHSIG = 1
GRACE_SECONDS = 15  # after one rank fails, the others have this long to close their files and end by themselves


def launch(config: Config, arguments: list[str]) -> int:
    card = setup.prepare_environment(config.hardware)
    count = cards.count_gpus(config.hardware, card)
    if (config.hardware.machines or 1) > 1:
        raise BadInput(
            "hardware.machines is above 1. Start such a run with torchrun or srun: docs/reference/machines.md."
        )
    cards.require_gpus(card, count)
    failed: list[dict[str, object]] = []
    while True:
        try:
            start_ranks(count, ["-m", "trainer", *arguments])
            return 0
        except GpuOutOfMemory as error:
            if len(failed) == reports.OOM_RETRIES or not can_be_leaner(config.plan):
                raise
            failed.append(error.settings)
            terminal.warn(
                f"{first_line(error)} The run goes on from its last checkpoint, if it has one, with a "
                f"leaner plan (try {len(failed)} of {reports.OOM_RETRIES})."
            )
            os.environ[reports.FAILED] = json.dumps(failed)


def start_ranks(count: int, arguments: list[str]) -> None:
    """Runs Python with `arguments` as `count` ranks. If they cannot communicate, retries with peer-to-peer off."""
    try:
        _run(count, arguments)
    except TrainerError as error:
        if error.status != CommunicationError.status or "NCCL_P2P_DISABLE" in os.environ:
            raise
        terminal.warn(
            f"{first_line(error)} Trying again with peer-to-peer off. Set NCCL_P2P_DISABLE=1 to "
            "skip the wait next time or, if this machine is only slow to start, raise hardware.timeout_s."
        )
        os.environ["NCCL_P2P_DISABLE"] = "1"
        _run(count, arguments)


def end_with_launcher() -> None:
    """Called in a rank, it asks the kernel to kill this process when the launcher dies, even by SIGKILL."""
    if reports.supervised():
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if str(os.getppid()) != os.environ["TRAINER_LAUNCHER"]:  # the launcher died before the prctl call
            os._exit(1)


def _run(count: int, arguments: list[str]) -> None:
    # The ranks rendezvous at this store. It gets a loopback socket, or it would listen on every network interface.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())

    ranks: list[Popen[bytes]] = []
    with TemporaryDirectory(prefix="lean-trainer-") as name, _forwarding_signals(ranks) as signals:
        folder = Path(name)
        for env in _environments(count, store.port, folder):
            # In a session of its own, a rank gets Ctrl-C from the launcher alone, and not from the terminal too.
            ranks.append(Popen([sys.executable, "-P", *arguments], env=env, start_new_session=True))
        if exit_codes := _wait_for(ranks):
            raise _explain(exit_codes, folder, signals)


def _explain(exit_codes: dict[int, int], folder: Path, signals: list[int]) -> TrainerError:
    """Returns the one error to show. After a signal it is never one that is retried, since the user asked to stop."""
    # Blame the first rank to exit, unless one got SIGKILL. A killed rank can exit late, while Linux frees its memory.
    killed = [rank for rank, code in exit_codes.items() if code == -signal.SIGKILL]
    cause = (killed or list(exit_codes))[0]
    if not reports.has_failure(folder, cause):
        if signals:
            return Stopped(reports.STOPPED_AT_ONCE, signals[0])
        return reports.unreported_end(folder, cause, exit_codes[cause])
    error = reports.first_failure(folder)
    is_retried = isinstance(error, GpuOutOfMemory) or error.status == CommunicationError.status
    return Stopped(str(error), signals[0]) if signals and is_retried else error


def _environments(count: int, port: int, folder: Path) -> list[dict[str, str]]:
    """Returns each rank's environment: the variables that torchrun would set, and those that identify this launcher."""
    shared = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **os.environ}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    shared |= {reports.FOLDER: str(folder), "TRAINER_LAUNCHER": str(os.getpid())}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


@contextmanager
def _forwarding_signals(ranks: list[Popen[bytes]]) -> Iterator[list[int]]:
    """Passes SIGTERM and Ctrl-C on to the ranks, which save and stop, and yields the list of those received.

    A second Ctrl-C kills the ranks.
    """
    received: list[int] = []

    def forward(number: int, _: FrameType | None) -> None:
        received.append(number)
        for rank in ranks:
            rank.send_signal(signal.SIGKILL if received.count(signal.SIGINT) > 1 else number)
        terminal.say("Stopping at the end of this step. Press Ctrl-C again to stop now.")

    with setup.handling_signals(forward):
        yield received


def _wait_for(ranks: list[Popen[bytes]]) -> dict[int, int]:
    """Waits, and returns {rank: exit code} for the ranks that failed, the earliest one first. It kills the rest."""
    with ThreadPoolExecutor(len(ranks)) as threads:
        ends = [threads.submit(rank.wait) for rank in ranks]
        first = next((end for end in as_completed(ends) if end.result()), None)
        if first is None:
            return {}
        wait(ends, GRACE_SECONDS)
        exit_codes = {ends.index(end): end.result() for end in (first, *ends) if end.done() and end.result()}
        for rank in ranks:
            with suppress(ProcessLookupError):
                os.killpg(rank.pid, signal.SIGKILL)
    return exit_codes
