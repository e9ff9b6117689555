"""The one loop. It names no engine and no task."""

import time
from collections import Counter
from contextlib import nullcontext
from typing import Any

from trainer import guards
from trainer.batching import Step
from trainer.engines.base import Update
from trainer.errors import Stopped
from trainer.objective import evaluating
from trainer.optimizer import learning_rate
from trainer.recompute import statistics_kept
from trainer.run import Run
from trainer.tasks.splits import seed_everything


def train(run: Run) -> None:
    recipe, engine, group, memory = run.config.train, run.engine, run.group, run.memory
    guards.rehearse(run)
    skipped_in_a_row = 0
    started = time.perf_counter()

    for number, step in enumerate(run.train_feed.training(run.done), run.done + 1):
        seed_everything(recipe.seed, number, group.rank)  # so a resumed run draws the same dropout
        sums: Counter[str] = Counter()
        for share, batch in step.micro_batches:
            with (
                engine.accumulating(share.last),
                nullcontext() if share.weight else statistics_kept(engine.model),
            ):
                with memory.phase("forward"):
                    terms = engine.module(batch)
                with memory.phase("backward"):
                    # The ranks' gradients are averaged, so this makes them those of the whole step's mean.
                    engine.backward(terms["loss"] * (share.weight * group.size / max(step.terms, 1)))
            # The sums stay on the device: nothing waits for it until the step ends.
            sums.update({name: value.detach() * share.weight for name, value in terms.items()})

        lr = learning_rate(recipe, number - 1, run.steps)
        with memory.phase("optimizer"):
            update = engine.step(lr)
        metrics = {"step": number, **means(run, sums, step.terms, "train")}
        metrics |= describe(run, number, step, update, lr, time.perf_counter() - started)
        skipped_in_a_row = skipped_in_a_row + 1 if update.skipped else 0
        guards.require_finite(run, metrics, skipped_in_a_row)

        last = number == run.steps
        if last or (recipe.eval_every and number % recipe.eval_every == 0):
            metrics |= evaluate(run)
        peaks, signals = zip(*group.gather((memory.take_peaks(), run.signal)), strict=True)
        run.record(metrics | memory.summarise(list(peaks)))

        stop = max(signals) if not last else 0
        if recipe.save_every and (last or stop or number % recipe.save_every == 0):
            run.save(number)
        if stop:
            saved = "It is saved: run the same command to go on." if recipe.save_every else "train.save_every is 0."
            raise Stopped(f"Stopped after step {number}. {saved}", stop)
        started = time.perf_counter()


def evaluate(run: Run) -> dict[str, float]:
    if run.eval_feed is None:
        return {}
    run.engine.share_buffers()
    sums: Counter[str] = Counter()
    with evaluating(run.engine.model):
        for step in run.eval_feed.evaluation():
            for share, batch in step.micro_batches:
                with run.memory.phase("evaluation"):
                    terms = run.engine.module(batch)
                sums.update({name: value.double() * share.weight for name, value in terms.items()})
    return means(run, sums, float(run.eval_feed.terms.sum()), "eval")


def means(run: Run, sums: Counter[str], terms: float, prefix: str) -> dict[str, float]:
    """Every rank's sums, added up and divided by the count of loss terms."""
    total: Counter[str] = Counter()
    for part in run.group.gather({name: float(value) for name, value in sums.items()}):
        total.update(part)
    return {f"{prefix}/{name}": value / max(terms, 1) for name, value in total.items()}


def describe(run: Run, number: int, step: Step, update: Update, lr: float, seconds: float) -> dict[str, Any]:
    metrics = {
        "train/grad_norm": update.grad_norm,
        "train/lr": lr,
        "train/rows": step.rows,
        "train/tokens": step.size,
        "train/step_seconds": seconds,
        "train/rows_per_second": step.rows / seconds,
        "train/tokens_per_second": step.size / seconds,
    }
    if scale := run.engine.loss_scale():
        metrics |= {"train/loss_scale": scale.value, "train/skipped_steps": number - run.engine.updates}
    return metrics
