"""`trainer.fit`, from top to bottom: recipe -> config -> task -> plan -> engine -> loop -> export."""

import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from trainer import checks
from trainer.config import Config
from trainer.core.batching import BatchLoader
from trainer.core.data import Split
from trainer.core.errors import TrainerError
from trainer.core.metrics import evaluate
from trainer.core.task import Task
from trainer.core.torch_utils import seed_everything
from trainer.engines import start_engine
from trainer.monitor.logger import MetricsLogger, summarise
from trainer.monitor.memory import MemoryMonitor
from trainer.planner.choice import make_plan, plan_for_run, require_planned
from trainer.planner.plan import Plan
from trainer.recipe import Overrides, Recipe, load
from trainer.runs.folder import Result, RunFolder
from trainer.runs.training import OnStep, Training
from trainer.runtime import limits, setup
from trainer.runtime.fusing import fused_objective
from trainer.runtime.group import WatchedGroup
from trainer.tasks.loading import Splits, load_task


def plan(recipe: Recipe, task: Task | None = None, overrides: Overrides = ()) -> Plan:
    """Returns the settings that `fit` would choose, with the predicted memory and time. It loads no weights."""
    config = load(recipe, overrides)
    with setup.planning():
        machine = limits.describe_machine(config)
        return make_plan(config, Splits(_task(config, task), config.train.seed, config.hardware.workers), machine)


def fit(recipe: Recipe, task: Task | None = None, overrides: Overrides = (), on_step: OnStep | None = None) -> Result:
    """Plans, trains, evaluates and exports in this process, which joins the other ranks if a launcher started it.

    Called again with the same `output`, it resumes. `on_step(metrics)` runs on the first rank after each step. If it
    returns True, the run finishes at that step.
    """
    config = load(recipe, overrides)
    with setup.joined(config.hardware) as group, _clearing_traceback_locals(), ExitStack() as workers:

        def fork_workers(split: Split) -> None:
            # Fork before any row is read or the model is built, or the workers would inherit open files and weights.
            workers.enter_context(split.start_workers(group))

        splits = Splits(_task(config, task), config.train.seed, config.hardware.workers, fork_workers)
        with RunFolder(config, splits, group).opened() as folder:
            if not folder.start.finished:
                _run(config, splits, folder, group, on_step)
            group.on_first_rank(lambda: summarise(folder))
            return group.on_first_rank(folder.result)


def _run(config: Config, splits: Splits, folder: RunFolder, group: WatchedGroup, on_step: OnStep | None) -> None:
    """Plans, checks, trains and exports. Cheap checks come first, and `cleanup` undoes the stages in reverse order."""
    task, train = splits.task, config.train
    with ExitStack() as cleanup:
        # The plan, before any weight is loaded.
        plan = group.on_first_rank(lambda: plan_for_run(config, splits, group))

        # The data. One rank on each machine goes first, and fills the dataset caches for the others.
        with group.main_process_first():
            checks.require_usable_data(train, splits)
            model_changed = task.adapt_to_data(splits.training.known_rows)
        if model_changed:
            plan = group.on_first_rank(lambda: plan_for_run(config, splits, group))
        training, evaluation = splits.training, splits.evaluation
        if evaluation and not folder.start.done:
            group.on_first_rank(lambda: checks.warn_of_shared_rows(training, evaluation))
        loader = BatchLoader(training, train, group, plan)
        eval_loader = BatchLoader(evaluation, train, group, plan) if evaluation else None

        # The model, wrapped in the engine that the plan chose.
        cleanup.enter_context(setup.as_planned(config, plan, group))
        memory = cleanup.enter_context(closing(MemoryMonitor(plan, group)))
        with memory.phase("loading"):
            with group.main_process_first():
                seed_everything(train.seed)
                model = task.build_model().train()
            require_planned(task, model, plan)
            group.on_first_rank(lambda: folder.require_same_model(model))
            memory.prepare_advice(loader, model)
            engine = start_engine(fused_objective(task, model, plan, group.device), train, group, plan.deepspeed)
            cleanup.callback(engine.close)

        # The last checkpoint, if there is one, and a test of the loss on a few rows.
        run = Training(folder, engine, loader, memory, on_step)
        run.load_checkpoint()
        cleanup.enter_context(setup.handling_signals(run.note_signal))
        memory.reset_peaks()  # so that the first step does not report the peaks of loading
        group.watchdog.training = True
        checks.try_loss(config, engine, loader, eval_loader, memory.phase)
        initial = {} if folder.start.done else evaluate(engine, eval_loader, memory.phase, "eval/initial_")
        if initial and not task.has_after_step:  # train.monitor may be a metric that only after_step returns
            run.require_monitor([name.replace("initial_", "", 1) for name in initial])

        # The loop, and the export.
        group.on_first_rank(lambda: folder.begin(plan))
        logger = cleanup.enter_context(MetricsLogger(folder, plan))
        run.train_and_export(eval_loader, logger.log, initial)


def _task(config: Config, task: Task | None) -> Task:
    seed_everything(config.train.seed)
    return load_task(config) if task is None else task


@contextmanager
def _clearing_traceback_locals() -> Iterator[None]:
    """Clears the local variables in an error's traceback, since a notebook keeps it and would keep the model alive."""
    try:
        yield
    except (TrainerError, KeyboardInterrupt) as error:
        link: BaseException | None = error
        while link:
            traceback.clear_frames(link.__traceback__)
            link = link.__context__
        raise
