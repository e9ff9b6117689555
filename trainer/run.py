"""Everything that the loop needs, set up in the order that fails earliest and costs least."""

import signal
import threading
from contextlib import ExitStack
from pathlib import Path
from types import FrameType
from typing import Any

from trainer import terminal
from trainer.batching import Feed, count_steps
from trainer.config import Config
from trainer.engines.start import start_engine
from trainer.errors import BadInput, DoesNotFit
from trainer.hardware import limits, setup
from trainer.monitor.logbook import Logbook
from trainer.monitor.memory import MemoryMonitor
from trainer.objective import Objective
from trainer.planner import table
from trainer.planner.choice import make_plan
from trainer.plans import Plan
from trainer.ranks import reports
from trainer.ranks.group import Group
from trainer.storage import checkpoint
from trainer.storage.export import export
from trainer.storage.folder import RunFolder, identify
from trainer.tasks.base import Task
from trainer.tasks.splits import Splits, seed_everything


class Run:
    """`folder` and `logbook` exist on the first rank alone. `cleanup` undoes the set-up, in reverse."""

    folder: RunFolder
    logbook: Logbook
    plan: Plan

    def __init__(self, config: Config, task: Task, group: Group, cleanup: ExitStack) -> None:
        self.config, self.task, self.group, self.cleanup = config, task, group, cleanup
        self.output = Path(config.output)
        self.splits = Splits(task, config.train.seed)
        self.signal = 0  # the one that asked the run to stop
        self.done, self.finished, self._resume_from = group.on_first_rank(self._open_folder)

    def prepare(self) -> None:
        """Plans, reads the data, and only then loads the model."""
        config, group = self.config, self.group
        self.plan = plan = group.on_first_rank(self._make_plan)
        if group.device.type == "cuda":
            self.cleanup.enter_context(setup.device_as_planned(config, plan))
        with group.one_first():
            rows, held_out = self.splits.train, self.splits.eval
        self.steps = count_steps(config.train, len(rows))
        self.train_feed = Feed(self.task, rows, config.train, group, plan)
        self.eval_feed = None if held_out is None else Feed(self.task, held_out, config.train, group, plan)

        self.memory = MemoryMonitor(plan, group)
        self.cleanup.callback(self.memory.close)
        with self.memory.phase("loading"):
            with group.one_first():
                seed_everything(config.train.seed)
                model = self.task.build_model().train()
            self.engine = start_engine(Objective(self.task, model, plan, group.device), plan, config.train, group)
            self.cleanup.callback(self.engine.close)
            if self._resume_from:
                checkpoint.load(self.engine, self._resume_from)
                terminal.say(f"Resuming after step {self.done}, from {self._resume_from}.")
        self._catch_signals()
        group.on_first_rank(self._begin)
        self.memory.take_peaks()
        group.watchdog.training = True

    def record(self, metrics: dict[str, Any]) -> None:
        if self.group.rank == 0:
            self.logbook.record(metrics)

    def save(self, step: int) -> None:
        epoch, steps = divmod(step, self.train_feed.steps_per_epoch)
        position = {"epoch": epoch, "row": steps * self.config.train.batch_size}
        with self.memory.phase("saving"):
            checkpoint.save(self.engine, self.output / "checkpoints", step, position)
        self.group.on_first_rank(lambda: None)  # the others wait here, where a slow disk meets no time limit

    def finish(self) -> None:
        with self.memory.phase("export"):
            export(self.engine, self.output / "model")
        self.group.on_first_rank(lambda: self.folder.note(finished=self.steps))

    def _open_folder(self) -> tuple[int, bool, Path | None]:
        """The steps that are done, whether that is all of them, and the checkpoint to go on from."""
        self.folder = folder = RunFolder(self.output)
        self.cleanup.callback(folder.close)
        if not folder.has_progress:
            return 0, False, None
        folder.require_same(identify(self.config, self.splits))
        steps, finished = count_steps(self.config.train, len(self.splits.train)), folder.record["finished"]
        if finished and finished >= steps:
            return finished, True, None
        path = checkpoint.newest_sound(self.output / "checkpoints")
        if finished and not path:
            raise BadInput(
                f"output: the run in {self.output} is finished, with no checkpoint to go on from. Set another."
            )
        done = checkpoint.step_of(path) if path else 0
        if done > steps:
            raise BadInput(f"train.max_steps or train.epochs ends the run at step {steps}, but it is at step {done}.")
        return done, False, path

    def _make_plan(self) -> Plan:
        machine = limits.running_machine(self.config, self.group.size, len(set(self.group.hosts)))
        plan = make_plan(self.config, self.splits, machine)
        table.show(plan)
        if not plan.fits and not self.config.plan.force:
            raise DoesNotFit(table.refusal(plan))
        return plan

    def _begin(self) -> None:
        self.folder.begin(self.config, self.plan, identify(self.config, self.splits), self.done)
        unit = "rows" if self.task.size_unit == "rows" else "tokens"
        self.logbook = Logbook(self.config, self.folder, self.done, self.steps, unit)
        self.cleanup.push(lambda kind, *_: self.logbook.close(failed=kind is not None))

    def _catch_signals(self) -> None:
        def note(number: int, _: FrameType | None) -> None:
            # The launcher counts Ctrl-Cs itself.
            if self.signal == number == signal.SIGINT and not reports.supervised():
                raise KeyboardInterrupt
            self.signal = number

        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                previous = signal.signal(number, note)
                self.cleanup.callback(signal.signal, number, previous)
