"""The training loop: batch, forward, backward, step, log, save. It works with any engine and any task."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from trainer.core import terminal
from trainer.core.batching import BatchLoader, Step
from trainer.core.engine import Engine
from trainer.core.errors import BadInput
from trainer.core.group import failing_together
from trainer.core.metrics import Metrics, Phase, as_metrics, evaluate, means
from trainer.core.optimizer import in_steps, learning_rates
from trainer.core.torch_utils import seed_everything


def do_nothing(*_: Any) -> Any:
    return None


@dataclass(frozen=True)
class Callbacks:
    """Hooks into the loop, such as for a logger. Every rank calls them, so write files only on rank 0.

    Each step runs, in order: the update, `after_update`, any evaluation, `Task.after_step`, `should_finish`, `log`,
    `save`, `end_step`. A run that ends early is evaluated after `should_finish`, if that step has no evaluation yet.

    A callback must not change the weights: do that in `Task.after_step`. State that must survive a resume, such as a
    moving average, is updated there too, and kept in the model's buffers.
    """

    # phase(name) is a context manager around each "forward", "backward", "optimizer", "evaluation" and "after_step".
    phase: Phase = nullcontext
    # after_update(metrics, is_last) may check the step, and add Python floats to its metrics.
    after_update: Callable[[Metrics, bool], None] = do_nothing
    # should_finish(metrics) returns True to end the run early. All ranks must give the same answer.
    should_finish: Callable[[Metrics], bool] = lambda metrics: False
    # log(metrics) runs once a step, with the means over all ranks.
    log: Callable[[Metrics], None] = do_nothing
    # save(metrics, is_last) runs every `save_every` steps, and at the last.
    save: Callable[[Metrics, bool], None] = do_nothing
    # end_step(metrics, is_last) may raise, to interrupt the run.
    end_step: Callable[[Metrics, bool], None] = do_nothing


def train(
    engine: Engine,
    loader: BatchLoader,
    eval_loader: BatchLoader | None = None,
    callbacks: Callbacks = Callbacks(),
    done: int = 0,
) -> int:
    """Trains from step `done` + 1 on, and returns the last step's number."""
    config = engine.train_config
    steps = loader.split.count_steps(config)
    rates = learning_rates(loader.task, config, steps)
    for warning in rates.warnings:
        terminal.warn(warning)

    for step in loader.training(done):
        # Batch, forward, backward.
        started = time.perf_counter() - step.data_seconds  # the step's time includes the wait for its rows
        sums = accumulate_gradients(engine, step, callbacks.phase)

        # Update.
        lr = rates.of_step(step.number)
        with callbacks.phase("optimizer"):
            grad_norm = engine.step(lr)
        metrics = step_metrics(engine, step, sums, started, grad_norm, lr)
        callbacks.after_update(metrics, step.is_last)

        # Evaluate, run the task's own code, and decide whether to go on.
        if step.is_last or is_due(step.number, config.eval_every, steps):
            metrics |= evaluate(engine, eval_loader, callbacks.phase)
        if loader.task.has_after_step:
            metrics |= after_step(engine, metrics, callbacks.phase)
        is_last = callbacks.should_finish(metrics) or step.is_last
        if is_last and "eval/loss" not in metrics:
            metrics |= evaluate(engine, eval_loader, callbacks.phase)

        # Log, save.
        callbacks.log(metrics)
        if config.save_every and (is_last or is_due(step.number, config.save_every, steps)):
            callbacks.save(metrics, is_last)
        callbacks.end_step(metrics, is_last)
        done = step.number
        if is_last:
            break
    return done


def accumulate_gradients(engine: Engine, step: Step, phase: Phase) -> Counter[str]:
    """Runs forward and backward on each of this rank's micro-batches. Returns the summed loss and metrics."""
    group = engine.group
    seed_everything(engine.train_config.seed, step.number, group.rank)  # so that a resumed run draws the same dropout
    # Divide by all ranks' target count to get a mean. Multiply by `group.size`, since the engine averages over ranks.
    factor = group.size / (step.target_count or 1)
    sums: Counter[str] = Counter()
    for micro in step.micro_batches:
        mask = 0.0 if micro.is_filler else 1.0
        with engine.micro_step(micro.is_last, micro.is_filler):
            with phase("forward"):
                batch_sums = engine.forward(micro.batch)
            with phase("backward"):
                engine.backward(batch_sums["loss"] * (mask * factor))
        # The sums stay on the GPU, so that the CPU need not wait for the GPU until the step ends.
        sums.update({name: value.detach() * mask for name, value in batch_sums.items()})
    step.failure.raise_on_all_ranks()
    return sums


def step_metrics(engine: Engine, step: Step, sums: Counter[str], started: float, norm: float, lr: float) -> Metrics:
    from_task = means(sums, step.target_count, engine.group, "train/")
    seconds = time.perf_counter() - started
    metrics = {
        "train/grad_norm": norm,
        "train/lr": lr,
        "train/rows": step.row_count,
        "train/tokens": step.size,
        "train/step_seconds": seconds,
        "train/data_seconds": step.data_seconds,
        "train/rows_per_second": step.row_count / seconds,
        "train/tokens_per_second": step.size / seconds,
    }
    if scale := engine.loss_scale():
        metrics |= {"train/loss_scale": scale.value, "train/skipped_steps": step.number - engine.updates}
    if step.number == 1:
        for name in sorted(from_task.keys() & metrics.keys()):
            terminal.warn(f"The run logs its own {name}, so the one from Task.loss is not logged. Rename it.")
    return {"step": step.number} | from_task | metrics


def after_step(engine: Engine, metrics: Metrics, phase: Phase) -> Metrics:
    """Runs `Task.after_step`, and returns its metrics and the time that it took."""
    started = time.perf_counter()
    # All ranks use one seed, so that their buffers stay equal. The final 1 makes it differ from the step's own seed.
    seed_everything(engine.train_config.seed, metrics["step"], 0, 1)
    with failing_together(engine.group), engine.group.watchdog.long_task(), phase("after_step"):
        with torch.no_grad(), engine.objective.autocast():
            returned = engine.objective.task.after_step(engine.model, dict(metrics))
        engine.model.train()
        _require_same_trainable(engine)
        own = as_metrics(returned or {}, "Task.after_step", taken=metrics)
    # Use rank 0's values, so that all ranks agree on when to stop.
    return engine.group.gather(own)[0] | {"train/after_step_seconds": time.perf_counter() - started}


def _require_same_trainable(engine: Engine) -> None:
    parameters = dict(engine.model.named_parameters())
    changed = [name for name, p in parameters.items() if p.requires_grad != (name in engine.trainable)]
    for name in changed:
        parameters[name].requires_grad_(name in engine.trainable)  # so that the step can still be saved
    if changed:
        raise BadInput(
            f"Task.after_step sets requires_grad of {changed[0]}, but the optimizer keeps the weights that it began "
            "with. To train in stages, start a new run for each, and load the last one's export in build_model."
        )


def is_due(number: int, every: float | None, steps: int) -> bool:
    """Whether step `number` is a multiple of `every`, which may be a fraction of the run's `steps`."""
    return bool(every) and number % in_steps(every, steps) == 0
