"""Prints the summary at the end of a run."""

import shlex
from pathlib import Path

from trainer.core import terminal
from trainer.runs.folder import RunFolder, monitored, series
from trainer.runs.stopping import Stopping
from trainer.tasks.built_in import predictor_for


def summarise(folder: RunFolder, has_on_step: bool) -> None:
    if folder.group.rank > 0:
        return
    last, model = folder.record["finished"], folder.path / "model"
    exported, history = folder.record.get("exported", last), folder.history()
    losses = series(history, "eval/loss")
    if folder.resume_point.finished:
        terminal.say(
            f"The run in {folder.path} is already finished, at step {last}. It is left as it is. "
            "To train afresh, add overwrite=true."
        )
    else:
        if last < (steps := folder.splits.training.count_steps(folder.config.train)):
            reason = _reason(folder, history, has_on_step)
            terminal.say(f"The run ended early, at step {last:,} of {steps:,}: {reason}.")
        which = "The model" if exported == last else f"The best model, of step {exported:,},"
        terminal.say(f"Done: {terminal.counted(last, 'steps')}. {which} is in {model}.")

    if exported in losses:
        now = f"{losses[exported]:.4g}" + ("" if exported == last else f" at step {exported:,}")
        if (before := series(history, "eval/initial_loss").get(1)) is not None:
            terminal.say(f"The eval loss was {before:.4g} before training, and is {now}.")
        else:
            terminal.say(f"The eval loss is {now}.")
    monitor = folder.config.train.monitor
    if monitor != "eval/loss" and exported in (scores := series(history, monitor)):
        terminal.say(f"{monitor} is {scores[exported]:.4g}.")
    if module := predictor_for(model):
        run = f"./{folder.path}" if str(folder.path).startswith("-") else str(folder.path)
        terminal.say(f"Try it: {shlex.join([_program(), 'predict', run, module.EXAMPLE])}")


def _reason(folder: RunFolder, history: list[dict], has_on_step: bool) -> str:
    train = folder.config.train
    if Stopping(train, folder.group, monitored(history, train.monitor), None).out_of_patience:
        better = f"{'lower' if train.monitor_mode == 'min' else 'higher'} {train.monitor.replace('eval/', 'eval ')}"
        return f"{terminal.counted(train.patience or 0, 'evaluations')} brought no {better} (train.patience)"
    if not folder.splits.training.is_streamed:
        return "on_step asked for it"
    is_short = history[-1]["train/rows"] < train.batch_size
    return "the stream ended" if is_short or not has_on_step else "the stream ended, or on_step asked for it"


def _program() -> str:
    """The command that starts the trainer from this working directory."""
    launcher = Path(__file__).resolve().parents[2] / "launch.sh"
    if not launcher.exists():
        return "lean-trainer"
    return "./launch.sh" if launcher.parent == Path.cwd() else str(launcher)
