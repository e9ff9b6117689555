"""The core trains on its own, no imports run in a circle, and a fork may delete any of the parts."""

import ast
import json
import re
import shutil
import sys
from contextlib import closing
from functools import cache
from graphlib import TopologicalSorter

import pytest

from tests.support import reference
from tests.support.deleted import PACKAGE
from tests.support.processes import QUIET, ROOT, Job, torchrun
from tests.support.tasks import Nested
from trainer.core import checkpoint, loop
from trainer.core.batching import BatchLoader
from trainer.core.config import Settings, Train
from trainer.core.data import Split
from trainer.core.errors import BadInput, TrainerError
from trainer.core.group import Group
from trainer.core.metrics import evaluate
from trainer.core.objective import Objective
from trainer.engines import start_engine

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


@cache
def imports(module):
    """The dotted names that a module imports: at its top, in a function, or for types."""
    names = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return names


def is_in(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def own_imports(module):
    return {name if name in FILES else name.rpartition(".")[0] for name in imports(module) if is_in(name, "trainer")}


def test_the_core_imports_only_itself_and_the_engines_only_the_core():
    allowed = {"trainer.core": ["trainer.core"], "trainer.engines": ["trainer.core", "trainer.engines"]}
    for package, below in allowed.items():
        found = {(module, name) for module in FILES if is_in(module, package) for name in own_imports(module)}
        assert found and not {(module, name) for module, name in found if not is_in(name, *below)}


def test_no_imports_run_in_a_circle():
    order = list(TopologicalSorter({module: own_imports(module) for module in FILES}).static_order())
    assert order.index("trainer.core.loop") < order.index("trainer.api")


def test_no_module_binds_a_name_twice():
    for module, path in FILES.items():
        names = []
        for node in ast.parse(path.read_text()).body:
            match node:
                case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
                    names += [name.id for name in ast.walk(target) if isinstance(name, ast.Name)]
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                    names.append(name)
                case ast.ImportFrom(names=aliases):
                    names += [alias.asname or alias.name for alias in aliases]
        assert len(names) == len(set(names)), module


def test_the_core_knows_no_engine_no_model_library_and_no_logger():
    libraries = "accelerate", "deepspeed", "transformers", "peft", "datasets", "wandb"
    names = {name for module in FILES if is_in(module, "trainer.core") for name in imports(module)}
    assert not {name for name in names if is_in(name, *libraries)}


def test_help_and_a_misspelt_key_do_not_wait_for_torch():
    program = "import sys; sys.modules['torch'] = None; from trainer.cli import main; main()"
    assert "RECIPE" in Job([sys.executable, "-c", program, "--help"], cold=True).succeed().stdout
    misspelt = Job([sys.executable, "-c", program, ROOT / "recipes/digits.yaml", "train.bach_size=2"], cold=True)
    assert_refused(misspelt, "Did you mean batch_size?")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (Settings("fsdp"), "accelerate or deepspeed"),
        (Settings("accelerate", zero_stage=2), "need the engine deepspeed"),
        (Settings("accelerate", half_weights=True), "bf16 or fp16"),
        (Settings("accelerate", offload_activations=True), "needs checkpointing"),
        (Settings("accelerate", paged_share=0.5), "only adamw and adamw_8bit can be paged"),
        (Settings("deepspeed", zero_stage=1), "does not work element by element"),
        (Settings("deepspeed"), "zero_stage of 1 to 3"),
        (Settings("deepspeed", zero_stage=2, precision="bf16"), "half_weights"),
    ],
)
def test_settings_by_hand_that_no_engine_can_follow_are_refused(settings, words):
    task, group, train = Nested(), Group("cpu"), Train(optimizer="torch.optim:Adafactor")
    with pytest.raises(BadInput, match=words):
        start_engine(Objective(task, task.build_model(), settings, group.device), train, group)


def test_the_loop_takes_no_step_past_its_last():
    task, group, settings, train = Nested(), Group("cpu"), Settings("accelerate"), Train(max_steps=2)
    engine = start_engine(Objective(task, task.build_model(), settings, group.device), train, group)
    loader = BatchLoader(Split(task, "train", train.seed), train, group, settings)
    assert loop.train(engine, loader, done=5) == 5 and engine.updates == 0
    engine.close()


def test_a_callback_evaluates_the_training_rows_through_a_split_of_its_own():
    task, group, settings, train = Nested(), Group("cpu"), Settings("accelerate"), Train(max_steps=2)
    engine = start_engine(Objective(task, task.build_model(), settings, group.device), train, group)
    loader, other = (BatchLoader(Split(task, "train", train.seed), train, group, settings) for _ in range(2))
    assert loop.train(engine, loader, callbacks=loop.Callbacks(log=lambda _: evaluate(engine, other))) == 2
    with pytest.raises(BadInput, match="Make a Split for each"):
        loop.train(engine, loader, callbacks=loop.Callbacks(log=lambda _: evaluate(engine, loader)))
    engine.close()


def test_a_step_that_is_saved_again_keeps_its_checkpoint_if_the_disk_is_full(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    task, group = Nested(), Group("cpu")
    engine = start_engine(Objective(task, task.build_model(), Settings("accelerate"), group.device), Train(), group)
    checkpoint.save(engine, tmp_path, {"step": 1}, {})
    monkeypatch.setattr(checkpoint, "save_file", fail)
    with pytest.raises(TrainerError, match="Earlier checkpoints are intact"):
        checkpoint.save(engine, tmp_path, {"step": 1}, {})
    assert checkpoint.latest_valid(tmp_path) == tmp_path / "step-1"
    engine.close()


def test_a_run_from_the_start_is_not_saved_beside_a_later_step_which_a_resume_would_take(tmp_path):
    task, group = Nested(), Group("cpu")
    engine = start_engine(Objective(task, task.build_model(), Settings("accelerate"), group.device), Train(), group)
    checkpoint.save(engine, tmp_path, {"step": 9}, {})
    with pytest.raises(BadInput, match="step-9 is later"):
        checkpoint.save(engine, tmp_path, {"step": 1}, {})
    engine.close()


@pytest.mark.parametrize("change", [{"batch_size": 5}, {"shuffle": False}, {"seed": 7}])
def test_a_checkpoint_is_not_resumed_on_other_rows(tmp_path, change):
    def engine(train):
        return closing(start_engine(Objective(task, task.build_model(), settings, group.device), train, group))

    task, group, settings = Nested(), Group("cpu"), Settings("accelerate")
    with engine(Train()) as first:
        checkpoint.save(first, tmp_path, {"step": 1}, {})
    with engine(Train(**change)) as second, pytest.raises(BadInput, match=f"saved with train.{min(change)}="):
        checkpoint.load(second, tmp_path / "step-1")


def test_a_program_that_never_stops_its_workers_still_ends():
    program = (
        "from trainer.core import group, workers; running = workers.Workers(str, 1, group.Group('cpu'), str, 0); "
        "running.submit(iter([7]), pin=False); print(running.take())"
    )
    assert Job([sys.executable, "-c", program], cold=True).succeed(timeout=90).stdout == "7\n"


@pytest.mark.needs("engines/deepspeed")
def test_the_core_and_the_engines_alone_train_and_resume_on_either_engine_and_any_ranks(tmp_path):
    for name in ("core", "engines"):
        shutil.copytree(PACKAGE / name, tmp_path / "trainer" / name)
    shutil.copy(PACKAGE / "__init__.py", tmp_path / "trainer")

    def evaluations(start, engine, steps):
        command = [*start, ROOT / "recipes/minimal.py", engine, str(steps)]
        output = Job(command, {"PYTHONPATH": tmp_path}, cwd=tmp_path).succeed().stdout
        return {int(step): float(loss) for step, loss in re.findall(r"step (\d+):.* eval (\S+)", output)}

    alone, two_ranks = [sys.executable], torchrun("--nproc-per-node=2")
    unbroken = evaluations(alone, "accelerate", 80)
    assert unbroken[80] < 0.05  # the targets have a variance of 0.5
    shutil.rmtree(tmp_path / "runs")
    legs = [(alone, "deepspeed"), (two_ranks, "accelerate"), (two_ranks, "deepspeed"), (alone, "accelerate")]
    for steps, (start, engine) in zip((20, 40, 60, 80), legs, strict=True):
        assert evaluations(start, engine, steps) == {steps: pytest.approx(unbroken[steps], rel=0.01)}


def fork(folder, *deleted):
    """A copy of the checkout without these paths of the package, and a way to run Python in it."""
    for name in ("trainer", "recipes", "configs", "tests"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "pyproject.toml", folder)
    for path in (folder / "trainer" / name for name in deleted):
        path.unlink(missing_ok=True) if path.suffix else shutil.rmtree(path, ignore_errors=True)
    return lambda *arguments: Job([sys.executable, "-m", *arguments], {"PYTHONPATH": folder}, cwd=folder)


def assert_refused(job, words):
    assert job.wait().status == 2 and words in job.output and "Traceback" not in job.output, job.output


@pytest.mark.needs("tasks/causal_lm")
def test_a_fork_for_language_models_alone_runs(tmp_path, tiny_lm, token_file):
    parts = [
        "engines/deepspeed",
        "tasks/image_classification",
        "cli/doctor.py",
        "monitor/wandb.py",
    ]
    python = fork(tmp_path, *parts)
    run = ["quickstart", f"model.name={tiny_lm}", f"data.train={token_file}", "train.max_steps=2", "hardware.card=cpu"]
    python("trainer", *run, "data.eval=2", "output=run").succeed()
    assert len(reference.metrics(tmp_path / "run")) == 2 and (tmp_path / "run/model/model.safetensors").exists()
    assert_refused(python("trainer", *run, "plan.zero_stage=2"), "trainer/engines/deepspeed")
    assert_refused(python("trainer", "cnn_transformer"), "trainer/tasks/image_classification")
    assert_refused(python("trainer", "doctor"), "needs trainer.cli.doctor")
    assert_refused(python("trainer", "doctor", "a.json"), "needs trainer.engines.deepspeed")
    # A test that needs what is gone is skipped, and the one beside it still passes.
    tests = python("pytest", "-v", "tests/planner/test_optimizers.py", "-k", "is_sharded or bad_argument").succeed()
    assert "is_sharded SKIPPED" in tests.stdout and "named_by_the_plan PASSED" in tests.stdout


@pytest.mark.needs("tasks/image_classification", "engines/deepspeed", "cli/doctor")
def test_a_fork_for_images_alone_runs(tmp_path, tiny_lm):
    python = fork(tmp_path, "tasks/causal_lm", "monitor/wandb.py")
    small = ["model.size=tiny", "model.image_size=16", "data.train=synthetic", "data.eval=2", "train.batch_size=2"]
    run = python("trainer", "cnn_transformer", *small, *QUIET, "train.max_steps=2", "plan.zero_stage=2", "output=run")
    assert "Try it" in run.succeed().stdout
    assert len(reference.metrics(tmp_path / "run")) == 2 and any((tmp_path / "run/model").iterdir())
    assert_refused(python("trainer", "quickstart"), "there is no trainer/tasks/causal_lm/")
    assert_refused(python("trainer", "data", "dpo"), "needs trainer.tasks.causal_lm")
    assert_refused(python("trainer", "predict", tiny_lm, "a"), "the built-in tasks (image_classification)")
    (tmp_path / "run/model/adapter_config.json").write_text("{}")
    assert_refused(python("trainer", "export", "run", "merged", "--merge"), "needs trainer.tasks.causal_lm")
    findings = json.loads(python("trainer", "doctor", "--json").wait().stdout)["findings"]
    assert findings and "wandb" not in [finding["key"] for finding in findings]
