"""The parts stand side by side: the loop needs none of them, and a fork may delete any."""

import ast
import json
import shutil
import sys
from functools import cache

import pytest

from tests.support import reference
from tests.support.deleted import PACKAGE, PARTS
from tests.support.processes import QUIET, ROOT, Job

# The only files outside a part that may import it, each ready for its absence.
DOORS = {
    "engines/deepspeed": {
        "engines/__init__.py",
        "planner/approval.py",
        "planner/choice.py",
        "planner/search.py",
        "planner/zero_terms.py",
    },
    "tasks/causal_lm": {"__init__.py", "tasks/settings.py", "cli/data.py", "cli/export.py", "cli/predict.py"},
    "tasks/image_classification": {"__init__.py", "tasks/settings.py", "cli/predict.py"},
    "cli/doctor": set(),
    "monitor/wandb": {"monitor/logger.py", "cli/doctor.py"},
}


@cache
def imports(path):
    """The dotted names that a file imports, at its top or in a function."""
    nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Import | ast.ImportFrom)]
    return [f"{getattr(node, 'module', '')}.{alias.name}.".lstrip(".") for node in nodes for alias in node.names]


def importers(name):
    """The package's files that import the module `name`, or one below it."""
    found = (path for path in PACKAGE.rglob("*.py") if any(each.startswith(f"{name}.") for each in imports(path)))
    return {path.relative_to(PACKAGE).as_posix() for path in found}


def test_the_loop_loads_no_planner_command_engine_or_task():
    program = "import json, sys, trainer.loop; print(json.dumps(list(sys.modules)))"
    loaded = json.loads(Job([sys.executable, "-c", program], cold=True).succeed().stdout)
    ours = ["planner", "cli", "engines.accelerate", "engines.deepspeed", "monitor", "checks", "storage"]
    ours += ["tasks.causal_lm.task", "tasks.image_classification.task"]
    unwanted = (*(f"trainer.{name}" for name in ours), "deepspeed", "accelerate", "transformers", "wandb")
    loaded = set(loaded) - {"trainer.planner", "trainer.planner.layouts"}  # the table that a recipe is checked against
    assert "trainer.engines.base" in loaded and not [name for name in loaded if name.startswith(unwanted)]


@pytest.mark.parametrize("part", PARTS)
def test_a_part_is_imported_only_where_its_absence_is_expected(part):
    outside = {path for path in importers(f"trainer.{part}".replace("/", ".")) if not path.startswith(part)}
    assert outside <= DOORS[part]


def test_each_library_is_known_to_its_own_part_alone():
    assert all(path.startswith("engines/deepspeed/") for path in importers("deepspeed"))
    assert importers("wandb") <= {"monitor/wandb.py"}
    assert importers("accelerate") == {"engines/accelerate.py"} and not importers("unittest")


def test_a_librarys_private_modules_are_imported_by_compat_files_alone():
    files = (path for path in PACKAGE.rglob("*.py") if path.name != "compat.py")
    assert not [(path, name) for path in files for name in imports(path) if "._" in name]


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
    assert_refused(python("trainer", "doctor"), "trainer.cli.doctor")
    # A test that needs what is gone is skipped, and the one beside it still passes.
    tests = python("pytest", "-v", "tests/planner/test_optimizers.py", "-k", "is_sharded or bad_argument").succeed()
    assert "is_sharded SKIPPED" in tests.stdout and "named_by_the_plan PASSED" in tests.stdout


@pytest.mark.needs("tasks/image_classification", "engines/deepspeed", "cli/doctor")
def test_a_fork_for_images_alone_runs(tmp_path):
    python = fork(tmp_path, "tasks/causal_lm", "monitor/wandb.py")
    small = ["model.size=tiny", "model.image_size=16", "data.train=synthetic", "data.eval=2", "train.batch_size=2"]
    python(
        "trainer", "cnn_transformer", *small, *QUIET, "train.max_steps=2", "plan.zero_stage=2", "output=run"
    ).succeed()
    assert len(reference.metrics(tmp_path / "run")) == 2 and any((tmp_path / "run/model").iterdir())
    assert_refused(python("trainer", "quickstart"), "trainer/tasks/causal_lm")
    findings = json.loads(python("trainer", "doctor", "--json").wait().stdout)["findings"]
    assert findings and "wandb" not in [finding["key"] for finding in findings]
