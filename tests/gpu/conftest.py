"""./launch.sh test tests/gpu: checks this machine's card, downloads nothing, and writes gpu-report.json."""

import json
import os
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

REHEARSAL = bool(os.environ.get("GPU_REHEARSAL"))  # the same checks on the CPU, at a tiny size
REPORT = Path(os.environ.get("GPU_REPORT", "gpu-report.json"))


@pytest.fixture(scope="session", autouse=True)
def report(private_environment):
    """What the tests measure. It is written even if they fail."""
    if not (REHEARSAL or torch.cuda.is_available()):
        pytest.skip("there is no GPU")
    if not REHEARSAL:
        del os.environ["OMP_NUM_THREADS"]  # an offloaded optimizer needs the cores
    figures = {
        "card": "cpu" if REHEARSAL else torch.cuda.get_device_name(),
        "versions": {name: version(name) for name in ("torch", "deepspeed", "accelerate", "transformers")},
    }
    yield figures
    REPORT.write_text(json.dumps(figures, indent=1))
