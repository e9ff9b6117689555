"""The one loop: batch, forward, backward, step, log, save. It works with any engine and any task."""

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

Metrics = dict[str, Any]  # a step's numbers by name: "step", "train/loss", "train/lr", "eval/loss" and so on
Phase = Callable[[str], AbstractContextManager[Any]]
StepEnd = Callable[[Metrics, bool], None]  # gets a step's metrics, and whether the run ends there
SMALL_BUFFER_BYTES = 2**20


def do_nothing(*_: Any) -> Any:
    return None


@dataclass(frozen=True)
class Callbacks:
    """How anything else, such as a logger, joins the loop. They are called in this order, and on every rank.

    So one that writes a file should do so only where `engine.group.rank == 0`.
    """

    phase: Phase = nullcontext  # surrounds "forward", "backward", "optimizer", "evaluation" and "after_step"
    check: Callable[[Metrics], None] = do_nothing  # after the update; it raises if the step has gone wrong
    save_early: StepEnd = do_nothing  # before an evaluation that `save` will follow, in case the run is killed in it
    measure: Callable[[Metrics], Metrics | None] = do_nothing  # returns more metrics for this step
    should_finish: Callable[[Metrics], bool] = do_nothing  # true makes this step the last
    log: Callable[[Metrics], None] = do_nothing  # once a step, with all its metrics
    save: StepEnd = do_nothing  # every `train.save_every` steps, and at the last
    end_step: StepEnd = do_nothing  # it may raise, to interrupt the run
    rescue: StepEnd = do_nothing  # gets the last whole step, if an error ends the run


def train(
    engine: Engine,
    loader: BatchLoader,
    eval_loader: BatchLoader | None = None,
    on: Callbacks = Callbacks(),
    done: int = 0,
    initial: Metrics | None = None,
) -> int:
    """Trains from step `done` + 1 on, and returns the last step's number. `initial` adds to the metrics of step 1."""
    config = engine.train
    steps = loader.split.count_steps(config)
    rates = learning_rates(loader.task, config, steps)

    with LastWholeStep(engine, on.rescue) as whole:
        for step in loader.training(done):
            # Batch, forward, backward.
            started = time.perf_counter() - step.data_seconds
            sums = accumulate_gradients(engine, step, on.phase)

            # Update.
            with whole.being_replaced():
                lr = rates.of(done)
                with on.phase("optimizer"):
                    grad_norm = engine.step(lr)
                metrics = step_metrics(engine, step, sums, started) | {"train/grad_norm": grad_norm, "train/lr": lr}
                if initial and step.number == 1:
                    metrics |= initial
                on.check(metrics)
                whole.metrics, whole.is_last = metrics, step.is_last
            done = step.number

            # Evaluate.
            saves = bool(config.save_every) and (step.is_last or is_due(done, config.save_every, steps))
            if step.is_last or is_due(done, config.eval_every, steps):
                if saves and not loader.task.has_after_step:
                    on.save_early(metrics, step.is_last)
                metrics |= evaluate(engine, eval_loader, on.phase)

            # The task's own code, and whether to go on.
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
    """Forward and backward on each of this rank's micro-batches. It returns the totals of what `Task.loss` gave."""
    group = engine.group
    seed_everything(engine.train.seed, step.number, group.rank)  # so that a resumed run draws the same dropout
    # The loss is a mean over all ranks' rows. The engine averages the ranks' gradients, and `group.size` undoes that.
    scale = group.size / (step.loss_count or 1)
    sums: Counter[str] = Counter()
    for micro in step.micro_batches:
        with engine.micro_step(micro.is_last, is_filler=not micro.weight):
            with phase("forward"):
                batch_sums = engine.forward(micro.batch)
            with phase("backward"):
                engine.backward(batch_sums["loss"] * (micro.weight * scale))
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
    """The means of the task's sums over all the rows of `loader`, and what `Task.score` makes of their outputs."""
    if loader is None:
        return {}
    engine.share_buffers()
    seed_everything(engine.train.seed, 0, engine.group.rank)  # so that a random loss is comparable between steps
    sums: Counter[str] = Counter()
    count, outputs = 0.0, Outputs(loader.task, engine.group)
    with evaluating(engine.model):
        for step in loader.evaluation():
            count += step.loss_count
            for micro in step.micro_batches:
                # A rank that fails holds its error and goes on. Under ZeRO-3 it cannot: others wait for its shards.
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
        _require_same_trainable(engine)
        try:
            own = {str(name): float(value) for name, value in returned.items()}
        except (AttributeError, TypeError, ValueError, RuntimeError):
            raise BadInput(f"Task.after_step returned {returned!r:.80}. Return a dict of numbers, or None.") from None
        if taken := own.keys() & metrics.keys():
            raise BadInput(f"Task.after_step returns {min(taken)}, which the run logs itself. Rename it.")
    # The first rank's values, so that all ranks agree on when to stop.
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


def means(sums: Counter[str], count: float, group: Group, prefix: str) -> Metrics:
    """Every rank's sums, added up and divided by the count of loss terms."""
    values = [torch.as_tensor(value, dtype=torch.float64, device=group.device) for value in sums.values()]
    own = dict(zip(sums, torch.stack(values).tolist(), strict=True))  # one wait for the GPU, not one a metric
    total: Counter[str] = Counter()
    for part in group.gather(own):
        total.update(part)
    return {f"{prefix}{name}": value / (count or 1) for name, value in total.items()}


def is_due(number: int, every: float | None, steps: int) -> bool:
    """Whether step `number` is a multiple of `every`, which may be a fraction of the run's `steps`."""
    return bool(every) and number % in_steps(every, steps) == 0


class LastWholeStep:
    """When an error ends the run, it calls `rescue`, so that the last finished step can still be saved.

    That is possible only outside an update, and only if all ranks have the error, since they save together.
    """

    def __init__(self, engine: Engine, rescue: StepEnd) -> None:
        self.engine, self.rescue = engine, rescue
        self.metrics: Metrics | None = None
        self.is_last = False
        # The failed step has changed buffers, such as BatchNorm's statistics, so the small ones are copied each step.
        self._places: list[tuple[nn.Module, str]] = [
            (module, name)
            for module in engine.model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.nbytes <= SMALL_BUFFER_BYTES
        ]
        self._buffers: dict[tuple[nn.Module, str], torch.Tensor] = {}

    @contextmanager
    def being_replaced(self) -> Iterator[None]:
        """Surrounds an update. If that fails halfway, there is no step to rescue."""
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
