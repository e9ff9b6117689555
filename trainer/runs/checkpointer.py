"""A run's checkpoints: resuming from one, saving new ones, and loading the one to export."""

import math
from typing import Any

from trainer.core import checkpoint, terminal
from trainer.core.batching import BatchLoader
from trainer.core.engine import Engine
from trainer.core.errors import TrainerError
from trainer.core.optimizer import learning_rates
from trainer.monitor.memory import MemoryMonitor
from trainer.runs.folder import RunFolder, monitored
from trainer.runs.stopping import Stopping


class Checkpointer:
    """All ranks call each method together."""

    def __init__(
        self, folder: RunFolder, engine: Engine, loader: BatchLoader, stopping: Stopping, memory: MemoryMonitor
    ) -> None:
        self.engine, self.loader, self.stopping, self.memory = engine, loader, stopping, memory
        self.folder, self.path, self.resume_point = folder, folder.path / "checkpoints", folder.resume_point
        self._saved = self.resume_point.done

    def resume(self) -> None:
        if path := self.resume_point.checkpoint:
            with self.memory.phase("loading"):
                checkpoint.load(self.engine, path)
            terminal.say(f"Resuming after step {self.resume_point.done}, from {path}.")
        if self.resume_point.extends:
            done, steps = self.resume_point.done, self.folder.goal()[0]
            rate = learning_rates(self.loader.task, self.engine.train, steps).of(done)
            terminal.say(
                f"The run had finished. Its schedule now spans {steps:,} steps, so the rate restarts at {rate:.3g}."
            )

    def save(self, metrics: dict[str, Any], ends_here: bool) -> None:
        """Saves the step that `metrics` describe, if it is not saved yet, and prunes checkpoints to `train.keep`."""
        train = self.engine.train
        if ends_here:
            self.folder.mark_last_step(metrics["step"])
        if self._saved == self.resume_point.done:
            self.folder.note_state()
        if self._saved != metrics["step"]:
            with self.memory.phase("saving"):
                checkpoint.save(self.engine, self.path, metrics, self.loader.position(metrics["step"]))
            self._saved = metrics["step"]
        keep = train.keep if train.save_every else 1
        # The other ranks wait in `on_first_rank`, which does not time out while a slow disk makes progress.
        self.engine.group.on_first_rank(lambda: checkpoint.prune(self.path, keep, self.stopping.step_to_export))

    def load_step_to_export(self, last: int) -> int:
        """Returns the step to export. Under `train.export: best`, it loads the best step's checkpoint first."""
        step = self.stopping.step_to_export or last
        if step != last:
            step = self.engine.group.on_first_rank(lambda: self._best_kept(step, last))
            with self.memory.phase("loading"):
                checkpoint.load(self.engine, self.path / f"step-{step}")
        return step

    def _best_kept(self, best: int, last: int) -> int:
        """The best step may be gone, if the run began with `train.export: last` or another `train.monitor`."""
        train, kept = self.engine.train, list(map(checkpoint.step_of, checkpoint.stored(self.path)))
        scores = monitored(self.folder.history(), train.monitor)
        scores = {step: score for step, score in scores.items() if step in kept and math.isfinite(score)}
        step = (min if train.monitor_mode == "min" else max)(scores, key=scores.__getitem__, default=last)
        if step != best:
            terminal.warn(f"train.export is best, but that step, {best}, was not kept. Of those kept, {step} is best.")
        if damage := checkpoint.damage_of(self.path / f"step-{step}"):
            raise TrainerError(
                f"train.export is best, but the checkpoint of that step, {step}, cannot be used ({damage}). "
                "The command `export` makes a model of any other that is kept."
            )
        return step
