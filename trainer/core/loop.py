"""The one loop: batch, forward, backward, step, log, save. It names no engine and no task."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainer.core.batching import BatchLoader, Step
from trainer.core.engine import Engine
from trainer.core.errors import BadInput, Stopped
from trainer.core.group import Group, failing_together, is_on_all_ranks
from trainer.core.objective import evaluating
from trainer.core.optimizer import in_steps, learning_rates
from trainer.core.scores import Outputs
from trainer.core.torch_utils import seed_everything

Metrics = dict[str, Any]
Phase = Callable[[str], AbstractContextManager[Any]]
SMALL_BUFFER_BYTES = 2**20


def do_nothing(*_: Any) -> Any:
    return None


@dataclass(frozen=True)
class Callbacks:
    """All that the loop knows of the world outside it. Every rank calls each one, in this order."""

    phase: Phase = nullcontext  # surrounds "forward", "backward", "optimizer", "evaluation" and "after_step"
    check: Callable[[Metrics], None] = do_nothing  # after the update; it raises if the step has gone wrong
    measure: Callable[[Metrics], Metrics | None] = do_nothing  # more metrics for the step's line
    should_finish: Callable[[Metrics], bool] = do_nothing  # true finishes the run at this step
    log: Callable[[Metrics], None] = do_nothing
    save: Callable[[Metrics, bool], None] = do_nothing  # also told whether the run ends there; may be called twice
    end_step: Callable[[Metrics, bool], None] = do_nothing  # likewise; it may raise, to interrupt the run
    rescue: Callable[[Metrics, bool], None] = do_nothing  # as `save`, before an error ends the run


def train(
    engine: Engine,
    loader: BatchLoader,
    eval_loader: BatchLoader | None = None,
    on: Callbacks = Callbacks(),
    done: int = 0,
    initial: Metrics | None = None,
) -> int:
    """Takes the steps after the first `done`, and returns the number of the last. `initial` joins the first's line."""
    config = engine.train  # the recipe's `train` keys
    steps = loader.split.count_steps(config)
    rates = learning_rates(loader.task, config, steps)

    with LastWholeStep(engine, on.rescue) as whole:
        for step in loader.training(done):
            # Batch, forward, backward.
            started = time.perf_counter() - step.data_seconds
            sums = accumulate_gradients(engine, step, on.phase)

            # Step.
            with whole.being_replaced():
                lr = rates.of(done)
                with on.phase("optimizer"):
                    grad_norm = engine.step(lr)
                metrics = step_metrics(engine, step, sums, started) | {"train/grad_norm": grad_norm, "train/lr": lr}
                metrics |= initial if initial and not done else {}
                on.check(metrics)
                whole.metrics, whole.is_last, done = metrics, step.is_last, step.number

            # Evaluate.
            saves = bool(config.save_every) and (step.is_last or is_due(done, config.save_every, steps))
            if step.is_last or is_due(done, config.eval_every, steps):
                if saves and not loader.task.has_after_step:
                    on.save(metrics, step.is_last)  # first, so that a kill in a long evaluation costs no training
                metrics |= evaluate(engine, eval_loader, on.phase)
            if loader.task.has_after_step:
                metrics |= after_step(engine, metrics, on.phase)
                whole.keep_buffers()
            metrics |= on.measure(metrics) or {}
            finished = on.should_finish(metrics) or step.is_last
            if finished and "eval/loss" not in metrics:
                metrics |= evaluate(engine, eval_loader, on.phase)

            # Log, save.
            on.log(metrics)
            if saves or (config.save_every and finished):
                on.save(metrics, finished)
            on.end_step(metrics, finished)
            if finished:
                break
    return done


def accumulate_gradients(engine: Engine, step: Step, phase: Phase) -> Counter[str]:
    """Forward and backward on each of this rank's micro-batches. It returns the sums that the task's loss gave."""
    group = engine.group
    seed_everything(engine.train.seed, step.number, group.rank)  # so that a resumed run draws the same dropout
    sums: Counter[str] = Counter()
    for micro in step.micro_batches:
        with engine.micro_step(micro.is_last, is_filler=not micro.weight):
            with phase("forward"):
                batch_sums = engine.forward(micro.batch)
            with phase("backward"):
                # The ranks' gradients are averaged, so this makes them those of the whole step's mean loss.
                engine.backward(batch_sums["loss"] * (micro.weight * group.size / (step.loss_count or 1)))
        # The sums stay on the GPU: nothing waits for it until the step ends.
        sums.update({name: value.detach() * micro.weight for name, value in batch_sums.items()})
    step.failure.raise_on_all_ranks()
    return sums


def step_metrics(engine: Engine, step: Step, sums: Counter[str], started: float) -> Metrics:
    metrics = {"step": step.number, **means(sums, step.loss_count, engine.group, "train/")}
    seconds = time.perf_counter() - started
    metrics |= {
        "train/rows": step.rows,
        "train/tokens": step.size,
        "train/step_seconds": seconds,
        "train/data_seconds": step.data_seconds,
        "train/rows_per_second": step.rows / seconds,
        "train/tokens_per_second": step.size / seconds,
    }
    if scale := engine.loss_scale():
        metrics |= {"train/loss_scale": scale.value, "train/skipped_steps": step.number - engine.updates}
    return metrics


def evaluate(engine: Engine, loader: BatchLoader | None, phase: Phase = nullcontext, prefix: str = "eval/") -> Metrics:
    if loader is None:
        return {}
    engine.share_buffers()
    seed_everything(engine.train.seed, 0, engine.group.rank)  # a loss with noise in it draws the same each time
    sums: Counter[str] = Counter()
    count, outputs = 0.0, Outputs(loader.task, engine.group)
    with evaluating(engine.model):
        for step in loader.evaluation():
            count += step.loss_count
            for micro in step.micro_batches:
                # Under ZeRO-3 the ranks fetch each weight together, so one that fails cannot keep pace.
                with step.failure.holding() if engine.settings.zero_stage < 3 else nullcontext():
                    with phase("evaluation"):
                        batch_sums = engine.forward(micro.batch)
                    outputs.add(batch_sums.pop("outputs", None), step, micro)
                    sums.update({name: value.double() * micro.weight for name, value in batch_sums.items()})
            step.failure.raise_on_all_ranks()
    return means(sums, count, engine.group, prefix) | outputs.scores(prefix, taken=sums)


def after_step(engine: Engine, metrics: Metrics, phase: Phase) -> Metrics:
    """What `Task.after_step` returns, and the time that it took."""
    task, started = engine.objective.task, time.perf_counter()
    seed_everything(engine.train.seed, metrics["step"], 0, 1)  # alike on all ranks, so that their buffers agree
    with failing_together(engine.group), engine.group.watchdog.long_task(), phase("after_step"):
        with torch.no_grad(), engine.objective.autocast():
            returned = task.after_step(engine.model, dict(metrics)) or {}
        engine.model.train()
        try:
            own = {str(name): float(value) for name, value in returned.items()}
        except (AttributeError, TypeError, ValueError, RuntimeError):
            raise BadInput(f"Task.after_step returned {returned!r:.80}. Return a dict of numbers, or None.") from None
        if taken := own.keys() & metrics.keys():
            raise BadInput(f"Task.after_step returns {min(taken)}, which the run logs itself. Rename it.")
    # The first rank's values, so that all ranks agree on when to stop.
    return engine.group.gather(own)[0] | {"train/after_step_seconds": time.perf_counter() - started}


def complete_step(engine: Engine, eval_loader: BatchLoader | None, saved: Metrics, phase: Phase) -> Metrics:
    """Adds what a step still lacked when it was saved: its evaluation, and `Task.after_step`."""
    metrics = dict(saved)
    if "eval/loss" not in metrics:
        metrics |= evaluate(engine, eval_loader, phase)
    if engine.objective.task.has_after_step and "train/after_step_seconds" not in metrics:
        metrics |= after_step(engine, metrics, phase)
    return metrics


def means(sums: Counter[str], count: float, group: Group, prefix: str) -> Metrics:
    """Every rank's sums, added up and divided by the count of loss terms."""
    values = [torch.as_tensor(value, dtype=torch.float64, device=group.device) for value in sums.values()]
    own = dict(zip(sums, torch.stack(values).tolist(), strict=True))  # one wait for the GPU, not one a metric
    total: Counter[str] = Counter()
    for part in group.gather(own):
        total.update(part)
    return {f"{prefix}{name}": value / (count or 1) for name, value in total.items()}


def is_due(number: int, every: float | None, steps: int) -> bool:
    return bool(every) and number % in_steps(every, steps) == 0


class LastWholeStep:
    """Hands the last whole step to `rescue` before an error ends the run, if the engine still holds that step."""

    def __init__(self, engine: Engine, rescue: Callable[[Metrics, bool], None]) -> None:
        self.engine, self.rescue = engine, rescue
        self.metrics: Metrics | None = None
        self.is_last = False
        # A forward pass changes buffers, such as BatchNorm's statistics. Large ones cost too much to copy at each step.
        self._places: list[tuple[nn.Module, str]] = [
            (module, name)
            for module in engine.model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.nbytes <= SMALL_BUFFER_BYTES
        ]
        self._buffers: dict[tuple[nn.Module, str], torch.Tensor] = {}

    @contextmanager
    def being_replaced(self) -> Iterator[None]:
        """Surrounds an update. If that fails, the weights are those of no whole step."""
        self.metrics = None
        yield
        self.keep_buffers()

    def keep_buffers(self) -> None:
        self._buffers = {(module, name): getattr(module, name).clone() for module, name in self._places}

    def __enter__(self) -> "LastWholeStep":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        is_fault = isinstance(error, Exception) and not isinstance(error, Stopped)
        if is_fault and self.metrics and is_on_all_ranks(error, self.engine.group):
            for (module, name), buffer in self._buffers.items():
                setattr(module, name, buffer)
            self.rescue(self.metrics, self.is_last)
