"""`trainer.fit`, from top to bottom: recipe -> config -> task -> plan -> engine -> loop -> export."""

import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from trainer import checks
from trainer.checks import warn_of_shared_rows
from trainer.config import Config
from trainer.core import checkpoint, loop, terminal
from trainer.core.batching import BatchLoader
from trainer.core.data import Split
from trainer.core.engine import Engine
from trainer.core.errors import TrainerError, first_line
from trainer.core.task import Task
from trainer.core.torch_utils import seed_everything
from trainer.engines import start_engine
from trainer.monitor.logger import MetricsLogger
from trainer.monitor.memory import MemoryMonitor
from trainer.monitor.summary import summarise
from trainer.planner.choice import make_plan, plan_for_run, require_planned
from trainer.planner.plan import Plan
from trainer.recipe import Overrides, Recipe, load
from trainer.runs.checkpointer import Checkpointer
from trainer.runs.export import export
from trainer.runs.folder import Result, RunFolder
from trainer.runs.stopping import OnStep, Stopping
from trainer.runtime import limits, setup
from trainer.runtime.fusing import fused_objective
from trainer.runtime.group import WatchedGroup
from trainer.tasks.loading import Splits, load_task


def plan(recipe: Recipe, task: Task | None = None, overrides: Overrides = ()) -> Plan:
    """The settings, the memory and the time that `fit` would take. It loads no weights."""
    config = load(recipe, overrides)
    with setup.planning():
        machine = limits.describe_machine(config)
        return make_plan(config, Splits(_task(config, task), config.train.seed, config.hardware.workers), machine)


def fit(recipe: Recipe, task: Task | None = None, overrides: Overrides = (), on_step: OnStep | None = None) -> Result:
    """Plans, trains, evaluates and exports in this process, which joins the other ranks if a launcher started it.

    Called again with the same `output`, it resumes. `on_step(metrics)` runs on the first rank after each step, and
    a true result finishes the run there.
    """
    config = load(recipe, overrides)
    with setup.joined(config.hardware) as group, _letting_go_on_error(), ExitStack() as workers:

        def fork_workers(split: Split) -> None:
            # Fork before any row is read or the model is built, or the workers would inherit open files and weights.
            workers.enter_context(split.start_workers(group))

        splits = Splits(_task(config, task), config.train.seed, config.hardware.workers, fork_workers)
        with RunFolder(config, splits, group) as folder:
            if not folder.resume_point.finished:
                _run(config, splits, folder, group, on_step)
            summarise(folder, has_on_step=on_step is not None)
            return folder.result()


def _run(config: Config, splits: Splits, folder: RunFolder, group: WatchedGroup, on_step: OnStep | None) -> None:
    """The cheap checks come first, so that a mistake shows early. `cleanup` undoes each stage, in reverse order."""
    task, train = splits.task, config.train
    with ExitStack() as cleanup:
        # The plan, before any weight is loaded.
        plan = group.on_first_rank(lambda: plan_for_run(config, splits, group))

        # The data. One rank of each machine goes first, and fills the caches.
        with group.main_process_first():
            checks.require_usable_data(train, splits)
            model_changed = task.adapt_to_data(splits.training.known_rows)
        if model_changed:
            plan = group.on_first_rank(lambda: plan_for_run(config, splits, group))
        training, evaluation = splits.training, splits.evaluation
        if evaluation and not folder.resume_point.done:
            group.on_first_rank(lambda: warn_of_shared_rows(training, evaluation))
        loader = BatchLoader(training, train, group, plan)
        eval_loader = BatchLoader(evaluation, train, group, plan) if evaluation else None

        # The model, in the plan's engine.
        cleanup.enter_context(setup.as_planned(config, plan, group))
        memory = cleanup.enter_context(closing(MemoryMonitor(plan, group)))
        with memory.phase("loading"):
            with group.main_process_first():
                seed_everything(train.seed)
                model = task.build_model().train()
            require_planned(task, model, plan)
            folder.require_same_layers(model)
            engine = start_engine(fused_objective(task, model, plan, group.device), train, group, plan.deepspeed)
            cleanup.callback(engine.close)

        # The last checkpoint, if there is one, and a trial of the loss.
        resumed = folder.resume_point
        stopping = Stopping(train, group, resumed.eval_losses, on_step)
        checkpoints = Checkpointer(folder, engine, loader, stopping, memory)
        checkpoints.resume()
        cleanup.enter_context(stopping.catching_signals())
        memory.take_peaks()  # discard the peaks of loading, so that the first step does not report them
        group.watchdog.training = True
        checks.try_loss(config, engine, loader, eval_loader, memory.phase)
        initial = {} if resumed.done else loop.evaluate(engine, eval_loader, memory.phase, "eval/initial_")
        if initial and not task.has_after_step:  # after_step may return the monitored metric later
            stopping.require_monitor([name.replace("initial_", "", 1) for name in initial])

        # The loop.
        folder.begin(plan)
        logger = cleanup.enter_context(MetricsLogger(folder, plan))
        last = _train(engine, loader, eval_loader, checkpoints, stopping, logger, memory, initial)

        # The export.
        exported = checkpoints.load_step_to_export(last)
        with memory.phase("export"):
            export(engine, folder.path / "model")
        folder.finish(last, exported)


def _train(
    engine: Engine,
    loader: BatchLoader,
    eval_loader: BatchLoader | None,
    checkpoints: Checkpointer,
    stopping: Stopping,
    logger: MetricsLogger,
    memory: MemoryMonitor,
    initial: loop.Metrics,
) -> int:
    """Runs the loop with `fit`'s callbacks, and returns the number of the last step."""
    train, resumed = engine.train, checkpoints.resume_point
    steps = loader.split.count_steps(train)

    # The last run may have saved a step, and then died before it had evaluated or logged that step.
    if resumed.unlogged:
        evaluates = resumed.ends_here or loop.is_due(resumed.done, train.eval_every, steps)
        metrics = _complete_step(engine, eval_loader if evaluates else None, resumed.unlogged, memory.phase)
        stopping.note(metrics)
        logger.log(metrics)
    elif resumed.checkpoint and (saved := checkpoint.metrics_of(resumed.checkpoint)):
        # An earlier resume may have logged the step, while the checkpoint still lacks what after_step changes.
        _complete_step(engine, None, saved, memory.phase)
    if resumed.ends_here or stopping.out_of_patience:
        return resumed.done

    callbacks = loop.Callbacks(
        phase=memory.phase,
        check=partial(checks.require_finite, engine, first_epoch_steps=min(steps, loader.steps_per_epoch)),
        save_early=checkpoints.save,
        measure=lambda metrics: memory.metrics() | _utilisation(memory.plan, metrics),
        should_finish=stopping.should_finish,
        log=logger.log,
        save=checkpoints.save,
        end_step=partial(stopping.end_step, checkpoints.save),
        rescue=partial(_save_before_error, checkpoints) if train.save_every else loop.do_nothing,
    )
    return loop.train(engine, loader, eval_loader, callbacks, resumed.done, initial)


def _complete_step(
    engine: Engine, eval_loader: BatchLoader | None, saved: loop.Metrics, phase: loop.Phase
) -> loop.Metrics:
    """Adds what a step still lacked when it was saved: its evaluation, and `Task.after_step`."""
    metrics = dict(saved)
    if "eval/loss" not in metrics:
        metrics |= loop.evaluate(engine, eval_loader, phase)
    if engine.objective.task.has_after_step and "train/after_step_seconds" not in metrics:
        metrics |= loop.after_step(engine, metrics, phase)
    return metrics


def _task(config: Config, task: Task | None) -> Task:
    seed_everything(config.train.seed)
    return load_task(config) if task is None else task


@contextmanager
def _letting_go_on_error() -> Iterator[None]:
    """Clears an error's local variables. A notebook keeps the last traceback, and so would keep the model too."""
    try:
        yield
    except (TrainerError, KeyboardInterrupt) as error:
        link: BaseException | None = error
        while link:
            traceback.clear_frames(link.__traceback__)
            link = link.__context__
        raise


def _utilisation(plan: Plan, metrics: loop.Metrics) -> loop.Metrics:
    peak = plan.peak_tokens_per_second
    return {"train/mfu": metrics["train/tokens_per_second"] / peak} if peak else {}


def _save_before_error(checkpoints: Checkpointer, metrics: loop.Metrics, is_last: bool) -> None:
    try:
        checkpoints.save(metrics, is_last)
    except Exception as error:  # it must not hide the error that ends the run
        terminal.warn(f"Step {metrics['step']:,} could not be saved: {first_line(error)}")
    else:
        terminal.say(f"Step {metrics['step']:,} is saved, so the run can go on from there.")
