"""tests/gpu on the CPU, so that it does not rot between runs on a card."""

import json

import pytest

from tests.support.processes import launch


@pytest.mark.needs("engines/deepspeed", "tasks/causal_lm", "tasks/image_classification")
def test_the_checks_for_a_card_run_at_a_tiny_size_and_write_their_report(tmp_path):
    env = {"GPU_REHEARSAL": "1", "GPU_REPORT": str(tmp_path / "report.json"), "PYTEST_ADDOPTS": ""}
    # These three start further trainers, and take a minute. `GPU_REHEARSAL=1 ./launch.sh test tests/gpu` runs them too.
    quick = "not (best_peer or memory_is_as_predicted or 8b_in_4_bits)"
    options = ["-k", quick, "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'work'}"]
    launch("test", "tests/gpu", *options, env=env).succeed(900)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["card"] == "cpu"
    assert report["pythia_2p8b on Dolly's lengths, as on a v100_16gb"]["plan"]["paged_share"] == 0.9
