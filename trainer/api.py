"""`trainer.fit`, from top to bottom: recipe -> config -> task -> plan -> engine -> loop -> export."""

from contextlib import ExitStack, closing

from trainer import loop
from trainer.batching import BatchLoader
from trainer.checks import guards
from trainer.checks.stopping import OnStep, Stopping
from trainer.config import Config, Plan
from trainer.engines import start_engine
from trainer.monitor.logger import MetricsLogger
from trainer.monitor.memory import MemoryMonitor
from trainer.monitor.summary import summarise
from trainer.objective import Objective
from trainer.planner.approval import plan_for_run, require_planned
from trainer.planner.choice import make_plan
from trainer.recipe import Overrides, Recipe, load
from trainer.runtime import limits, setup
from trainer.runtime.group import Group
from trainer.storage.checkpointer import Checkpointer
from trainer.storage.export import export
from trainer.storage.folder import Result, RunFolder
from trainer.tasks.base import Task
from trainer.tasks.loading import load_task
from trainer.tasks.splits import Splits
from trainer.utils.seeds import seed_everything


def plan(recipe: Recipe, task: Task | None = None, overrides: Overrides = ()) -> Plan:
    """The settings, the memory and the time that `fit` would take. It loads no weights."""
    config = load(recipe, overrides)
    with setup.planning():
        machine = limits.describe_machine(config)
        return make_plan(config, _splits(config, task), machine)


def fit(recipe: Recipe, task: Task | None = None, overrides: Overrides = (), on_step: OnStep | None = None) -> Result:
    """Plans, trains, evaluates and exports in this process, which joins the other ranks if a launcher started it.

    Called again with the same `output`, it resumes. `on_step(metrics)` runs on the first rank after each step, and
    a true result finishes the run there.
    """
    config = load(recipe, overrides)
    with setup.joined(config.hardware) as group:
        splits = _splits(config, task)
        with RunFolder(config, splits, group) as folder:
            if not folder.resume_point.finished:
                _run(config, splits, folder, group, on_step)
            summarise(folder, has_on_step=on_step is not None)
            return folder.result()


def _run(config: Config, splits: Splits, folder: RunFolder, group: Group, on_step: OnStep | None) -> None:
    """In the order that fails earliest and costs least. `cleanup` undoes it all, in reverse."""
    task, train = splits.task, config.train
    with ExitStack() as cleanup:
        # The plan, before any weight is loaded.
        plan = group.on_first_rank(lambda: plan_for_run(config, splits, group))

        # The data. One rank of each machine goes first, and fills the caches.
        with group.main_process_first():
            guards.require_usable_data(train, splits)
        loader = BatchLoader(task, splits.train, train, group, plan)
        eval_loader = None if splits.eval is None else BatchLoader(task, splits.eval, train, group, plan)

        # The model, in the plan's engine.
        cleanup.enter_context(setup.as_planned(config, plan, group))
        memory = cleanup.enter_context(closing(MemoryMonitor(plan, group)))
        with memory.phase("loading"):
            with group.main_process_first():
                seed_everything(train.seed)
                model = task.build_model().train()
            require_planned(task, model, plan)
            folder.require_same_layers(model)
            engine = start_engine(Objective(task, model, plan, group.device), plan, train, group)
            cleanup.callback(engine.close)

        # The last checkpoint, if there is one, and a trial of the loss.
        stopping = Stopping(train, group, folder.resume_point.eval_losses, on_step)
        checkpoints = Checkpointer(folder, engine, loader, stopping, memory)
        checkpoints.resume()
        cleanup.enter_context(stopping.catching_signals())
        memory.take_peaks()  # so that the first step's are its own
        group.watchdog.training = True
        guards.sanity_check(engine, loader, eval_loader, memory)

        # The loop.
        folder.begin(plan)
        logger = cleanup.enter_context(MetricsLogger(folder, plan))
        last = loop.train(engine, loader, eval_loader, checkpoints, stopping, logger, memory)

        # The export.
        exported = checkpoints.load_step_to_export(last)
        with memory.phase("export"):
            export(engine, folder.path / "model")
        folder.finish(last, exported)


def _splits(config: Config, task: Task | None) -> Splits:
    """The task and its data, which is read only when it is needed."""
    seed_everything(config.train.seed)
    return Splits(load_task(config) if task is None else task, config.train.seed)
