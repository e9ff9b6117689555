"""What `fit` adds around the loop: resuming, saving, the best step, stopping early or on a signal, and the export."""

import math
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from trainer import checks
from trainer.core import checkpoint, loop, terminal
from trainer.core.batching import BatchLoader
from trainer.core.engine import Engine
from trainer.core.errors import BadInput, Stopped, TrainerError, first_line, nearest
from trainer.core.group import failing_together, is_on_all_ranks
from trainer.core.metrics import Metrics, evaluate
from trainer.core.optimizer import learning_rates
from trainer.core.precision import stays_in_fp32
from trainer.monitor.memory import MemoryMonitor
from trainer.runs.export import export
from trainer.runs.folder import RunFolder
from trainer.runtime import reports

OnStep = Callable[[Metrics], Any]
Log = Callable[[Metrics], None]
SMALL_BUFFER_BYTES = 2**20


class Training:
    """Runs the loop with its callbacks. All ranks must call each method together, and they get the same results."""

    def __init__(
        self, folder: RunFolder, engine: Engine, loader: BatchLoader, memory: MemoryMonitor, on_step: OnStep | None
    ) -> None:
        self.folder, self.engine, self.loader, self.memory, self.on_step = folder, engine, loader, memory, on_step
        self.start, self.train, self.group = folder.start, folder.config.train, engine.group
        self._scores = dict(self.start.scores)  # train.monitor by evaluated step, including steps before a resume
        self._saved = self.start.done  # the step of the newest checkpoint
        self._asked_to_finish = False  # set when on_step returns True
        self._signal = 0
        self._completed_step: tuple[Metrics, bool] | None = None  # (metrics, is_last) of the last completed step
        self._snapshot = _Snapshot(engine)

    def load_checkpoint(self) -> None:
        if self.start.checkpoint:
            with self.memory.phase("loading"):
                checkpoint.load(self.engine, self.start.checkpoint)
            terminal.say(f"Resuming after step {self.start.done}, from {self.start.checkpoint}.")
        if self.start.extends:
            rate = learning_rates(self.loader.task, self.train, self.folder.steps).of_step(self.start.done + 1)
            terminal.say(f"The schedule now spans {self.folder.steps:,} steps, so the rate restarts at {rate:.3g}.")

    def train_and_export(self, eval_loader: BatchLoader | None, log: Log, initial: Metrics) -> None:
        """Takes the remaining steps, and exports the model. The `initial` eval metrics are logged with step 1."""
        last, steps = self.start.done, self.folder.steps
        self._complete_saved_step(eval_loader, log)
        if not (self.start.ends_here or self._is_out_of_patience()):
            callbacks = loop.Callbacks(
                phase=self._phase,
                after_update=partial(self._after_update, initial),
                should_finish=self._should_finish,
                log=log,
                save=self._save,
                end_step=self._end_step,
            )
            with self._saving_on_error():
                last = loop.train(self.engine, self.loader, eval_loader, callbacks, last)
        if last < steps and not self.start.ends_here:
            terminal.say(f"The run ended early, at step {last:,} of {steps:,}: {self._why_it_ended()}.")

        exported = self._step_to_keep() or last
        if exported != last:
            exported = self.group.on_first_rank(lambda: self._best_kept_step(last))
            with self.memory.phase("loading"):
                checkpoint.load(self.engine, self.folder.checkpoints / f"step-{exported}")
        with self.memory.phase("export"):
            export(self.engine, self.folder.path / "model")
        self.group.on_first_rank(lambda: self.folder.note(finished=last, exported=exported, goal=self.folder.goal))

    def _complete_saved_step(self, eval_loader: BatchLoader | None, log: Log) -> None:
        """Finishes the checkpoint's step, if the last run died before its evaluation, `after_step` or log line."""
        start = self.start
        if not (start.checkpoint and (metrics := checkpoint.metrics_of(start.checkpoint))):
            return
        is_due = start.ends_here or loop.is_due(start.done, self.train.eval_every, self.folder.steps)
        if start.unlogged and is_due and "eval/loss" not in metrics:
            metrics |= evaluate(self.engine, eval_loader, self.memory.phase)
        # The checkpoint lacks the changes that after_step made, so rerun after_step even if the step is logged.
        if self.loader.task.has_after_step and "train/after_step_seconds" not in metrics:
            metrics |= loop.after_step(self.engine, metrics, self.memory.phase)
        if start.unlogged:
            self._note_score(metrics)
            log(metrics)

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        if name == "optimizer":  # an update that fails halfway leaves weights that must not be saved
            self._completed_step = None
        with self.memory.phase(name):
            yield

    def _after_update(self, initial: Metrics, metrics: Metrics, is_last: bool) -> None:
        step, steps, train = metrics["step"], self.folder.steps, self.train
        if step == 1:
            metrics |= initial
        checks.require_finite(self.engine, metrics, first_epoch_steps=min(steps, self.loader.steps_per_epoch))
        self._completed_step = metrics, is_last
        self._snapshot.remember()
        # If both an evaluation and a save are due, save first, in case the run is killed during the evaluation.
        both_are_due = is_last or all(loop.is_due(step, every, steps) for every in (train.eval_every, train.save_every))
        if train.save_every and both_are_due and not self.loader.task.has_after_step:
            self._save(metrics, is_last)

    # Saving

    def _save(self, metrics: Metrics, is_last: bool) -> None:
        """Saves the step that `metrics` describe, if it is not saved yet, and prunes checkpoints to `train.keep`."""
        step, folder = metrics["step"], self.folder
        if is_last:  # record that training has ended, so that a resume only retries the last evaluation and the export
            self.group.on_first_rank(lambda: folder.note(ends=[step, *folder.goal]))
        if self._saved == self.start.done:
            self.group.on_first_rank(folder.note_state)
        if self._saved != step:
            with self.memory.phase("saving"):
                checkpoint.save(self.engine, folder.checkpoints, metrics, self.loader.position(step))
            self._saved = step
        keep = self.train.keep if self.train.save_every else 1
        # Pruning can be slow. The other ranks wait in `on_first_rank`, which does not time out while rank 0 works.
        self.group.on_first_rank(lambda: checkpoint.prune(folder.checkpoints, keep, self._step_to_keep()))

    @contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """Saves the last completed step if an error ends the run. All ranks must raise it, as they save together."""
        try:
            yield
        except Stopped:
            raise
        except Exception as error:
            if self._completed_step and self.train.save_every and is_on_all_ranks(error, self.group):
                self._save_completed_step(*self._completed_step)
            raise

    def _save_completed_step(self, metrics: Metrics, is_last: bool) -> None:
        try:
            with failing_together(self.group):
                self._snapshot.restore()
            self._save(metrics, is_last)
        except Exception as error:  # a failed save must not hide the error that ended the run
            terminal.warn(f"Step {metrics['step']:,} could not be saved: {first_line(error)}")
        else:
            terminal.say(f"Step {metrics['step']:,} is saved, so the run can go on from there.")

    def _end_step(self, metrics: Metrics, is_last: bool) -> None:
        """Saves the step if it is the best one to export. If any rank got a signal, saves and raises Stopped."""
        self._note_score(metrics)
        received = 0 if is_last else max(self.group.gather(self._signal))
        if metrics["step"] == self._step_to_keep() or (received and self.train.save_every):
            self._save(metrics, is_last)
        if received:
            saved = "It is saved: run the same command to go on." if self.train.save_every else "train.save_every is 0."
            with failing_together(self.group):
                raise Stopped(f"Stopped after step {metrics['step']}. {saved}", received)

    def note_signal(self, number: int, _: FrameType | None) -> None:
        """Handles SIGTERM and Ctrl-C, so that the run saves and stops at the end of the step."""
        # A second Ctrl-C stops the run at once. Under the launcher, leave that to the launcher, which kills all ranks.
        if self._signal == number == signal.SIGINT and not reports.supervised():
            raise KeyboardInterrupt
        self._signal = number

    # The best step, and stopping early

    def require_monitor(self, names: list[str]) -> None:
        if self.train.monitor not in names:
            raise BadInput(
                f"train.monitor is {self.train.monitor}, which the evaluation does not give."
                f"{nearest(self.train.monitor, names)} It gives {', '.join(names)}."
            )

    def _note_score(self, metrics: Metrics) -> None:
        if "eval/loss" in metrics and self.train.monitor in metrics:
            self._scores[metrics["step"]] = metrics[self.train.monitor]

    def _best_of(self, steps: Iterable[int]) -> int | None:
        scored = sorted(step for step in steps if math.isfinite(self._scores.get(step, math.inf)))
        best = min if self.train.monitor_mode == "min" else max
        return best(scored, key=self._scores.__getitem__, default=None)

    def _step_to_keep(self) -> int | None:
        return self._best_of(self._scores) if self.train.export == "best" else None

    def _best_kept_step(self, last: int) -> int:
        """Returns the best step that has a checkpoint. A better one may be gone if a resume changed the criteria."""
        step = self._best_of(map(checkpoint.step_of, checkpoint.stored(self.folder.checkpoints))) or last
        if step != (best := self._step_to_keep()):
            terminal.warn(f"train.export is best, but that step, {best}, was not kept. Of those kept, {step} is best.")
        if damage := checkpoint.damage_of(self.folder.checkpoints / f"step-{step}"):
            raise TrainerError(
                f"train.export is best, but the checkpoint of that step, {step}, cannot be used ({damage}). "
                "The command `export` makes a model of any other that is kept."
            )
        return step

    def _is_out_of_patience(self) -> bool:
        best = self._best_of(self._scores) or 0
        return sum(step > best for step in self._scores) >= (self.train.patience or math.inf)

    def _should_finish(self, metrics: Metrics) -> bool:
        if self.loader.task.has_after_step:  # after_step has just run, and its buffer updates belong to this step
            self._snapshot.remember()
        metrics |= self.memory.metrics()
        if peak := self.memory.plan.peak_tokens_per_second:
            metrics.setdefault("train/mfu", metrics["train/tokens_per_second"] / peak)
        if "eval/loss" in metrics:
            self.require_monitor([name for name in metrics if not name.startswith(("memory/", "eval/initial_"))])
        self._note_score(metrics)
        if on_step := self.on_step:
            self._asked_to_finish = self.group.on_first_rank(lambda: bool(on_step(dict(metrics))))
        return self._asked_to_finish or self._is_out_of_patience()

    def _why_it_ended(self) -> str:
        if not self._is_out_of_patience():
            return "on_step asked for it" if self._asked_to_finish else "the stream ended"
        train = self.train
        better = f"{'lower' if train.monitor_mode == 'min' else 'higher'} {train.monitor}"
        return f"{terminal.counted(train.patience or 0, 'evaluations')} brought no {better} (train.patience)"


class _Snapshot:
    """Remembers the tensors that a failed step may have changed before its update: buffers and frozen weights.

    Small buffers, such as BatchNorm's statistics, are copied. The rest would take too much memory, so only their
    checksums are kept, and `restore` raises if one has changed.
    """

    def __init__(self, engine: Engine) -> None:
        self._model, self._buffer_names = engine.model, list(engine.saved_buffers())
        task, can_edit = engine.objective.task, engine.settings.zero_stage < 3
        frozen = {name: p for name, p in engine.model.named_parameters() if not p.requires_grad}
        self._frozen = {name: p for name, p in frozen.items() if can_edit and stays_in_fp32(p, task)}
        self._copies: dict[str, Tensor] = {}
        self._checksums: dict[str, Tensor] = {}

    def remember(self) -> None:
        tensors = self._tensors()
        small = [name for name in self._buffer_names if tensors[name].nbytes <= SMALL_BUFFER_BYTES]
        self._copies = {name: tensors.pop(name).clone() for name in small}
        self._checksums = {name: _checksum(tensor) for name, tensor in tensors.items()}

    def restore(self) -> None:
        tensors = self._tensors()
        for name, checksum in self._checksums.items():
            if _checksum(tensors[name]) != checksum:
                raise TrainerError(f"{name} has changed since, and no copy of it is kept.")
        for name, copy in self._copies.items():
            path, _, attribute = name.rpartition(".")
            setattr(self._model.get_submodule(path), attribute, copy)

    def _tensors(self) -> dict[str, Tensor]:
        return {name: self._model.get_buffer(name) for name in self._buffer_names} | self._frozen


def _checksum(tensor: Tensor) -> Tensor:
    """Sums the tensor's bits as integers. The result stays on the GPU, so that the step does not wait for it."""
    integer = {1: torch.int8, 2: torch.int16}.get(tensor.itemsize, torch.int32)
    return tensor.detach().flatten().view(integer).sum(dtype=integer)
