"""SIGKILL at seeded moments, and a resume on another engine each time. KILLS=20 runs the long version."""

import os
import time

import numpy as np
from safetensors.torch import load_file

from tests.support import reference
from tests.support.processes import QUIET, launch
from tests.support.tasks import Faulty, Nested, named

KILLS = int(os.environ.get("KILLS", 3))
LAYOUTS = [(2, 3, "none"), (1, 0, "none"), (2, 2, "optimizer"), (1, 3, "all"), (2, 0, "none"), (1, 1, "none")]


def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(tmp_path):
    output, settings = tmp_path / "run", reference.TRAIN | {"epochs": 2 * KILLS}
    (tmp_path / "r.yaml").write_text(f"task: {named(Faulty)}\ntrain: {settings | {'save_every': 1}}\n")

    def start(turn):
        ranks, stage, offload = LAYOUTS[turn % len(LAYOUTS)]
        layout = [f"hardware.count={ranks}", f"plan.zero_stage={stage}", f"plan.offload={offload}"]
        return launch(tmp_path / "r.yaml", *QUIET, *layout, f"output={output}", env={"PAUSE": "0.1"})

    def newest():
        return max((int(path.stem[5:]) for path in output.glob("checkpoints/step-*[0-9]")), default=0)

    def being_written():
        return any(int(path.stem[5:]) > newest() for path in output.glob("checkpoints/*.partial"))

    rng, in_a_save = np.random.default_rng(0), 0
    for turn in range(KILLS):
        job, target = start(turn), newest() + rng.integers(1, 3)
        job.until(lambda target=target: newest() >= target)
        members = job.members()
        if turn % 2 == 0:
            job.until(being_written, pause=0)
        else:
            time.sleep(rng.uniform(0, 0.5))
        job.kill(members)
        assert job.wait().status
        in_a_save += being_written()
    start(KILLS).succeed()

    print(f"{in_a_save} of {KILLS} kills left a checkpoint half written")
    expected = reference.train_task(Nested(), settings)
    reference.assert_follows(expected, output, load_file(output / "model/model.safetensors"))
    assert not list(output.rglob("*.partial"))
