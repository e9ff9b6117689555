"""Builds device.cpp on first use, and gives the environment in which Python has a simulated GPU."""

import hashlib
import shutil
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

FOLDER = Path(__file__).parent
ROOT = FOLDER.parents[1]


def why_unavailable():
    """None if a GPU can be simulated here."""
    if torch.backends.cuda.is_built():
        return "the simulated GPU needs the CPU build of torch, and this one has real CUDA"
    if not shutil.which("g++"):
        return "the simulated GPU needs g++"
    return None


def environment(card, count=1, shapes_only=False):
    """For a fresh Python and all that it starts. The hub is switched off."""
    return {
        "SIMULATED_GPU": card,
        "SIMULATED_GPU_COUNT": str(count),
        "SIMULATED_GPU_SHAPES_ONLY": str(int(shapes_only)),
        "SIMULATED_GPU_LIBRARY": str(library()),
        "PYTHONPATH": f"{ROOT}:{FOLDER / 'startup'}",
        "HF_HUB_OFFLINE": "1",
    }


def library(cache=FOLDER / "__pycache__"):
    """The built device.cpp. A change to it, or another torch, builds it anew."""
    source, torch_folder = FOLDER / "device.cpp", Path(torch.__file__).parent
    key = hashlib.sha256(f"{source.read_text()} {torch.__version__} {torch_folder}".encode()).hexdigest()[:16]
    built, unfinished = cache / f"device-{key}.so", cache / f"device-{key}.unfinished"
    cache.mkdir(exist_ok=True)
    with FileLock(cache / "device.lock"):  # the tests' workers start together
        if not built.exists():
            headers, binaries = torch_folder / "include", torch_folder / "lib"
            command = ["g++", "-std=c++20", "-shared", "-fPIC", "-w", source, "-o", unfinished, "-I", headers]
            command += ["-L", binaries, "-ltorch_cpu", "-lc10", "-Xlinker", f"-rpath={binaries}"]
            subprocess.run(command, check=True)
            unfinished.rename(built)
    return built
