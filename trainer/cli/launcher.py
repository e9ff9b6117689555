"""Starts one process per GPU through torchrun's API, and reports a failure once, however many ranks meet it."""

import ctypes
import json
import os
import signal
import socket
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FrameType

import psutil
from torch.distributed import TCPStore
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from trainer.config import Config
from trainer.core import terminal
from trainer.core.errors import BadInput, CommunicationError, GpuOutOfMemory, Stopped, first_line
from trainer.core.utils import environment
from trainer.planner.layouts import can_be_leaner
from trainer.runtime import cards, reports, setup

_PR_SET_PDEATHSIG = 1


def launch(config: Config, arguments: list[str]) -> int:
    card = setup.prepare_environment(config.hardware)
    count = cards.count_devices(config.hardware, card)
    if (config.hardware.machines or 1) > 1:
        raise BadInput(
            "hardware.machines is above 1. Start such a run with torchrun or srun: docs/reference/machines.md."
        )
    cards.require_devices(card, count)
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
    """Runs Python with `arguments` as `count` ranks, and again with peer-to-peer off if they cannot talk."""
    try:
        _run(count, arguments)
    except CommunicationError as error:
        if "NCCL_P2P_DISABLE" in os.environ:
            raise
        terminal.warn(
            f"{first_line(error)} Trying again with peer-to-peer off. Set NCCL_P2P_DISABLE=1 to "
            "skip the wait next time or, if this machine is only slow to start, raise hardware.timeout_s."
        )
        os.environ["NCCL_P2P_DISABLE"] = "1"
        _run(count, arguments)


def end_with_launcher() -> None:
    """In a rank: has the kernel kill this process when the launcher dies, however it dies."""
    if reports.supervised():
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if str(os.getppid()) != os.environ["TRAINER_LAUNCHER"]:  # it died while this rank was starting
            os._exit(1)


def _run(count: int, arguments: list[str]) -> None:
    received: list[int] = []

    def forward(number: int, _: FrameType | None) -> None:
        """The first signal asks the ranks to save and stop. A second Ctrl-C does not wait."""
        received.append(number)
        ranks = psutil.Process().children()
        for rank in ranks:
            rank.send_signal(signal.SIGKILL if received.count(signal.SIGINT) > 1 else number)
        if not ranks:
            raise Stopped("Stopped before training began.", number)
        terminal.say("Stopping at the end of this step. Press Ctrl-C again to stop now.")

    # torch's store listens on every interface, unless it is handed a socket. torchrun then shares this one.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    defaults = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "10"}
    with TemporaryDirectory(prefix="lean-trainer-") as folder, environment(defaults | dict(os.environ)):
        os.environ |= {reports.FOLDER: folder, "TRAINER_LAUNCHER": str(os.getpid())}
        settings = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=count,
            run_id="lean-trainer",
            rdzv_backend="static",
            rdzv_endpoint=f"127.0.0.1:{store.port}",
            rdzv_configs={"rank": 0},
            max_restarts=0,
            monitor_interval=0.5,
            logs_specs=DefaultLogsSpecs(folder),
            signals_to_handle="SIGQUIT",  # a handler for SIGHUP would undo nohup
        )
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, forward)
        try:
            elastic_launch(settings, sys.executable)("-P", *arguments)
        except SignalException as error:
            raise Stopped(f"Ended by {error.sigval.name}.", error.sigval) from None
        except ChildFailedError as error:
            ends = {rank: failure.exitcode for rank, failure in sorted(error.failures.items())}
            raise reports.explain(ends, Path(folder), received) from None
