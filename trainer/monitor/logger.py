"""Each step's metrics, to metrics.jsonl, wandb, the terminal and memory.png."""

import json
import math
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.progress import BarColumn, MofNCompleteColumn, TextColumn
from rich.progress import Progress as Bar

from trainer.core import terminal
from trainer.core.errors import TrainerError, first_line
from trainer.planner.plan import Plan
from trainer.runs.folder import RunFolder

if TYPE_CHECKING:
    from trainer.monitor.wandb import Wandb

PLOT_SECONDS = 600
LINE_SECONDS = 5  # between plain lines of progress
WARNING_RATIO = 1.1  # warn when measured memory is this many times the prediction
# Warn once the wait for rows exceeds both this fraction of the steps' time and this many seconds in total.
WAITING_FRACTION, WAITING_SECONDS = 0.2, 3


class MetricsLogger:
    """Every rank calls it, but only the first rank writes."""

    def __init__(self, folder: RunFolder, plan: Plan) -> None:
        self.folder, self.plan = folder, plan
        self._writes = folder.group.rank == 0
        self._warned: set[str] = set()
        self._waited = self._stepped = 0.0  # seconds
        self._plotted = time.monotonic()
        self._chart: Path | None = None  # memory.png, if it was drawn at the latest step

    def __enter__(self) -> "MetricsLogger":
        self.folder.group.on_first_rank(self._open)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._writes:
            self.progress.close()
            chart = self._chart or self._plot()
            if self.wandb:
                self.wandb.close(failed=kind is not None, chart=chart)

    def _open(self) -> None:
        folder = self.folder
        self.wandb = _start_wandb(folder, self.plan)
        unit = "rows" if self.plan.size_unit == "rows" else "tokens"
        self.progress = Progress(
            folder.resume_point.done, folder.splits.training.count_steps(folder.config.train), unit
        )

    def log(self, metrics: dict[str, Any]) -> None:
        if not self._writes:
            return
        path = self.folder.path / "metrics.jsonl"
        # JSON has no infinity, which is the gradient norm of a skipped step.
        line = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
        try:
            with path.open("a") as file:
                file.write(json.dumps(line) + "\n")
        except OSError as error:
            raise TrainerError(
                f"{path} could not be written: {error.strerror}. Free some disk, then run the same command again."
            ) from None
        due = metrics["step"] == self.progress.steps or time.monotonic() - self._plotted > PLOT_SECONDS
        self._chart = self._plot() if due else None
        if self.wandb:
            self.wandb.log(metrics, self._chart)
        if metrics["step"] > self.folder.resume_point.done:  # otherwise an earlier process trained this step
            self.progress.show(metrics)
            self._compare_memory(metrics)
        if metrics["step"] > self.folder.resume_point.done + 1:  # a first step waits for the workers to get ahead
            self._watch_waiting(metrics)
        self.progress.show_scores(metrics)

    def _compare_memory(self, metrics: dict[str, Any]) -> None:
        for name in {"device", "host"} - self._warned:
            measured, predicted = metrics[f"memory/{name}_gib"], metrics[f"memory/predicted_{name}_gib"]
            if measured > WARNING_RATIO * predicted:
                self._warned.add(name)
                terminal.warn(
                    f"Measured {name} memory, {measured:.2f} GiB, is above the predicted {predicted:.2f} GiB. "
                    f"If the run gets near its limit, lower hardware.{name}_gib to get a leaner plan."
                )

    def _watch_waiting(self, metrics: dict[str, Any]) -> None:
        self._waited += metrics["train/data_seconds"]
        self._stepped += metrics["train/step_seconds"]
        if "data" in self._warned or self._waited <= max(WAITING_SECONDS, WAITING_FRACTION * self._stepped):
            return
        self._warned.add("data")
        split = self.folder.splits.training
        cure = f"Set hardware.workers={max(2, 2 * split.workers)} to make batches in that many processes."
        if split.is_streamed:
            cure += " They only augment and collate a stream's rows: if reading is slow, give the rows an index."
        fraction = self._waited / self._stepped
        terminal.warn(f"The steps spend {fraction:.0%} of their time waiting for rows (train/data_seconds). {cure}")

    def _plot(self) -> Path | None:
        self._plotted, path = time.monotonic(), self.folder.path / "memory.png"
        if history := self.folder.history():
            with suppress(OSError):  # if the disk is full, the next checkpoint or log line will say so
                plot(history, path)
                return path
        return None


class Progress:
    """One progress bar on a terminal, and plain lines elsewhere."""

    def __init__(self, done: int, steps: int, unit: str) -> None:
        self.steps, self.unit, self._first = steps, unit, done
        self._started, self._printed = time.monotonic(), -float("inf")
        self._bar = Bar(
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=terminal.console,
            auto_refresh=False,
            disable=not terminal.console.is_terminal,
        )
        self._task = self._bar.add_task("", total=steps, completed=done)
        self._bar.start()

    def show(self, metrics: dict[str, Any]) -> None:
        step, now = metrics["step"], time.monotonic()
        left = timedelta(seconds=round((now - self._started) / (step - self._first) * (self.steps - step)))
        memory = metrics["memory/device_gib"] or metrics["memory/host_gib"]
        speed = metrics[f"train/{self.unit}_per_second"]
        line = f"loss {metrics['train/loss']:.4f}  {speed:,.0f} {self.unit}/s  {memory:.2f} GiB  {left} left"
        self._bar.update(self._task, completed=step, description=line, refresh=True)
        if self._bar.disable and (now - self._printed > LINE_SECONDS or step == self.steps):
            terminal.say(f"step {step}/{self.steps}  {line}")
            self._printed = now

    def show_scores(self, metrics: dict[str, Any]) -> None:
        if scores := [f"{key} {value:.4f}" for key, value in metrics.items() if key.startswith("eval/")]:
            terminal.say(f"step {metrics['step']}/{self.steps}  {'  '.join(scores)}")

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()


def _start_wandb(folder: RunFolder, plan: Plan) -> "Wandb | None":
    keys = folder.config.wandb
    if keys.mode == "disabled":
        return None
    try:
        from trainer.monitor.wandb import Wandb
    except Exception as error:
        removed = isinstance(error, ModuleNotFoundError) and error.name in ("wandb", "trainer.monitor.wandb")
        if not removed or keys.model_dump(exclude_defaults=True):
            terminal.warn(f"wandb is not used: {first_line(error)}. Training goes on, into metrics.jsonl.")
        return None
    return Wandb(folder.config, plan, folder.record["wandb_id"], folder.record["logged"])


def plot(history: list[dict[str, Any]], path: Path) -> None:
    """Loss and memory by step."""
    from matplotlib.figure import Figure  # slow to import
    from matplotlib.ticker import MaxNLocator

    def series(key: str) -> tuple[list[int], list[float]]:
        lines = [line for line in history if line.get(key) is not None]
        return [line["step"] for line in lines], [line[key] for line in lines]

    figure = Figure(figsize=(9, 3))
    loss, memory = figure.subplots(1, 2, gridspec_kw={"left": 0.08, "right": 0.98, "bottom": 0.16, "top": 0.9})
    loss.plot(*series("train/loss"), label="train")
    loss.plot(*series("eval/loss"), "o-", label="eval")
    for name, label, colour in (("device", "GPU", "tab:green"), ("host", "host RAM", "tab:purple")):
        if any(series(f"memory/{name}_gib")[1]):
            memory.plot(*series(f"memory/{name}_gib"), color=colour, label=f"{label}, measured")
            memory.plot(*series(f"memory/predicted_{name}_gib"), "--", color=colour, label=f"{label}, predicted")
    memory.set_ylim(0, memory.get_ylim()[1] * 1.1)
    for axes, title in ((loss, "Loss"), (memory, "Peak memory (GiB)")):
        axes.set(title=title, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
