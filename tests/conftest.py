import gc
import os
from contextlib import suppress

import pytest
import torch
from hypothesis import settings

from tests.support import models, warm
from trainer.monitor.logger import MetricsLogger

pytest.register_assert_rewrite("tests.simulated_gpu.plain")
pytest_plugins = ["tests.support.deleted"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the tests run side by side, and their models are too small to gain by more
gc.set_threshold(100_000)  # a plan copies its model often, and collections would take much of its time
# gloo's threads spin when one preempts another on too few cores. As batch jobs they do not, and are 5 times as fast.
with suppress(OSError):  # a sandbox may not allow it
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
# Slowest first, so that the workers end together.
SLOW = [
    "test_gpu_layouts",
    "test_parity",
    "test_gpu_recipes",
    "test_faults",
    "test_large_models",
    "test_gpu_rehearsal",
    "test_qlora",
    "test_run_folder",
    "test_structure",
    "test_cli",
    "test_launchers",
    "test_checkpoint",
    "test_kills",
]


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start with the files that have the most tests


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: SLOW.index(item.path.stem) if item.path.stem in SLOW else len(SLOW))


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """No login, so that nothing reaches wandb's servers, and a data cache of the tests' own."""
    home = tmp_path_factory.mktemp("home")
    for name in [name for name in os.environ if name.startswith(("WANDB_", "SLURM_", "NCCL_"))]:
        del os.environ[name]
    os.environ |= {
        "OMP_NUM_THREADS": "1",
        "NETRC": str(home / "netrc"),
        "HF_DATASETS_CACHE": str(home / "datasets"),
        "WANDB_CONFIG_DIR": str(home),
        "WANDB_CACHE_DIR": str(home),
        "WANDB_ERROR_REPORTING": "false",
    }
    warm.environment.update(os.environ)


@pytest.fixture(autouse=True)
def quick_runs(request, monkeypatch):
    """A tiny run would spend most of its time in drawing its plot, and in collecting garbage among the imports."""
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr(MetricsLogger, "_plot", lambda self: None)
    gc.freeze()


@pytest.fixture(scope="session")
def tiny_lm(tmp_path_factory):
    """A folder with a tiny Llama, its tied weights and a tokenizer of single bytes."""
    folder = tmp_path_factory.mktemp("tiny_lm")
    models.language_model("llama").save_pretrained(folder)
    models.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def token_file(tmp_path_factory):
    return models.write_jsonl(tmp_path_factory.mktemp("rows") / "rows.jsonl", models.token_rows())
