"""Reports each step's metrics to metrics.jsonl, wandb, the terminal and memory.png, and prints the final summary."""

import math
import shlex
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from trainer.core import terminal
from trainer.core.errors import first_line
from trainer.planner.plan import Plan
from trainer.runs.folder import RunFolder, series
from trainer.tasks.built_in import predictor_for

if TYPE_CHECKING:
    from trainer.monitor.wandb import Wandb

PLOT_SECONDS = 600
LINE_SECONDS = 5  # seconds between progress lines, when the output is not a terminal
WARNING_RATIO = 1.1  # warn when measured memory is this many times the prediction
# Warn once the total wait for data exceeds both this fraction of the step time and this many seconds.
WAITING_FRACTION, WAITING_SECONDS = 0.2, 3
MEMORIES = {"device": "GPU memory", "host": "host RAM"}  # the name in a metric's key -> the name shown to the user


class MetricsLogger:
    """Logs metrics on the first rank, though all ranks call it. Progress is a bar on a terminal, else plain lines."""

    def __init__(self, folder: RunFolder, plan: Plan) -> None:
        self.folder, self.plan = folder, plan
        self.wandb: Wandb | None = None
        self._warned: set[str] = set()
        self._waited = self._stepped = 0.0  # total seconds spent waiting for data, and in steps
        self._plotted = time.monotonic()
        self._printed = -math.inf
        self._chart: Path | None = None  # memory.png, if it was drawn at the latest step
        columns = BarColumn(bar_width=20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
        self._bar = Progress(*columns, console=terminal.console, auto_refresh=False)
        self._bar_id = self._bar.add_task("", total=folder.steps, completed=folder.start.done)

    def __enter__(self) -> "MetricsLogger":
        self.folder.group.on_first_rank(self._open)
        return self

    def _open(self) -> None:
        self.wandb = _start_wandb(self.folder, self.plan, self.folder.record["logged"])
        self._started = time.monotonic()
        if terminal.console.is_terminal:
            self._bar.start()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self.folder.group.rank > 0:
            return
        if terminal.console.is_terminal:
            self._bar.stop()
        chart = self._chart or self._plot()
        if self.wandb and self.wandb.is_lost:  # as when Slurm signals every process, wandb's service among them
            self.wandb.close(failed=True)
            self.wandb = _start_wandb(self.folder, self.plan, self.wandb.logged)
        if self.wandb:
            self.wandb.close(failed=error_type is not None, chart=chart)

    def log(self, metrics: dict[str, Any]) -> None:
        if self.folder.group.rank > 0:
            return
        step, steps = metrics["step"], self.folder.steps
        self.folder.log(metrics)
        is_due = step == steps or time.monotonic() - self._plotted > PLOT_SECONDS
        self._chart = self._plot() if is_due else None
        if self.wandb:
            self.wandb.log(metrics, self._chart)
        taken = step - self.folder.start.done  # 0 if a resume is only logging the checkpoint's step
        if taken:
            self._show_progress(metrics, taken)
            self._compare_memory(metrics)
        if taken > 1:  # skip the first step, which always waits for the data workers to start
            self._watch_waiting(metrics)
        if scores := [f"{key} {value:.4f}" for key, value in metrics.items() if key.startswith("eval/")]:
            terminal.say(f"step {step}/{steps}  {'  '.join(scores)}")

    def _show_progress(self, metrics: dict[str, Any], taken: int) -> None:
        step, steps, now = metrics["step"], self.folder.steps, time.monotonic()
        left = timedelta(seconds=round((now - self._started) / taken * (steps - step)))
        memory = metrics["memory/device_gib"] or metrics["memory/host_gib"]
        unit = "rows" if self.plan.size_unit == "rows" else "tokens"
        speed = terminal.per_second(metrics[f"train/{unit}_per_second"], unit)
        line = f"loss {metrics['train/loss']:.4f}  {speed}  {memory:.2f} GiB  {left} left"
        if terminal.console.is_terminal:
            self._bar.update(self._bar_id, completed=step, description=line, refresh=True)
        elif now - self._printed > LINE_SECONDS or step == steps:
            terminal.say(f"step {step}/{steps}  {line}")
            self._printed = now

    def _compare_memory(self, metrics: dict[str, Any]) -> None:
        for name in MEMORIES.keys() - self._warned:
            measured, predicted = metrics[f"memory/{name}_gib"], metrics[f"memory/predicted_{name}_gib"]
            if measured > WARNING_RATIO * predicted:
                self._warned.add(name)
                terminal.warn(
                    f"Measured {MEMORIES[name]}, {measured:.2f} GiB, is above the predicted {predicted:.2f} GiB. "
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
        """Plots loss and memory by step to memory.png. Returns its path, or None if nothing was written."""
        from matplotlib.figure import Figure  # slow to import

        self._plotted = time.monotonic()
        if not (history := self.folder.history()):
            return None

        def points(key: str) -> tuple[list[int], list[float]]:
            values = series(history, key)
            return list(values), list(values.values())

        figure = Figure(figsize=(9, 3))
        loss, memory = figure.subplots(1, 2, gridspec_kw={"left": 0.08, "right": 0.98, "bottom": 0.16, "top": 0.9})
        loss.plot(*points("train/loss"), label="train")
        loss.plot(*points("eval/loss"), "o-", label="eval")
        for (name, label), colour in zip(MEMORIES.items(), ("tab:green", "tab:purple"), strict=True):
            if name == "host" or any(series(history, "memory/device_gib").values()):
                memory.plot(*points(f"memory/{name}_gib"), color=colour, label=f"{label}, measured")
                memory.plot(*points(f"memory/predicted_{name}_gib"), "--", color=colour, label=f"{label}, predicted")
        memory.set_ylim(0, memory.get_ylim()[1] * 1.1)
        for axes, title in ((loss, "Loss"), (memory, "Peak memory (GiB)")):
            axes.set(title=title, xlabel="step")
            axes.locator_params(axis="x", integer=True)
            axes.legend(frameon=False)
        with suppress(OSError):  # if the disk is full, the next checkpoint or log line will say so
            figure.savefig(self.folder.path / "memory.png", dpi=110)
            return self.folder.path / "memory.png"
        return None


def _start_wandb(folder: RunFolder, plan: Plan, logged: int) -> "Wandb | None":
    """Starts wandb, which has the steps up to `logged`, and sends it any later ones that are in metrics.jsonl."""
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
    wandb = Wandb(folder.config, plan, folder.record["wandb_id"], logged)
    for metrics in folder.history():
        wandb.log(metrics)
    return wandb


def summarise(folder: RunFolder) -> None:
    """Prints a finished run's summary: where the model is, its scores, and a command to try it."""
    last, model = folder.record["finished"], folder.path / "model"
    exported, history = folder.record.get("exported", last), folder.history()
    if folder.start.finished:
        terminal.say(f"The run in {folder.path} is already finished, at step {last}. overwrite=true replaces it.")
    else:
        which = "The model" if exported == last else f"The best model, of step {exported:,},"
        terminal.say(f"Done: {terminal.counted(last, 'steps')}. {which} is in {model}.")

    if exported in (losses := series(history, "eval/loss")):
        initial = series(history, "eval/initial_loss")
        before = f"was {initial[1]:.4g} before training, and " if initial else ""
        when = "" if exported == last else f" at step {exported:,}"
        terminal.say(f"The eval loss {before}is {losses[exported]:.4g}{when}.")
    monitor = folder.config.train.monitor
    if monitor != "eval/loss" and exported in (scores := series(history, monitor)):
        terminal.say(f"{monitor} is {scores[exported]:.4g}.")
    if module := predictor_for(model):
        run = f"./{folder.path}" if str(folder.path).startswith("-") else str(folder.path)
        terminal.say(f"Try it: {shlex.join([_program(), 'predict', run, module.EXAMPLE])}")


def _program() -> str:
    """Returns the command that starts the trainer from this working directory."""
    launcher = Path(__file__).resolve().parents[2] / "launch.sh"
    if not launcher.exists():
        return "lean-trainer"
    return "./launch.sh" if launcher.parent == Path.cwd() else str(launcher)
