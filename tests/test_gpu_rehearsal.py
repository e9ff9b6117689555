"""tests/gpu on the CPU, so that it does not rot between runs on a card."""

import json

from tests.support.processes import launch


def test_the_checks_for_a_card_run_at_a_tiny_size_and_write_their_report(tmp_path):
    env = {"GPU_REHEARSAL": "1", "GPU_REPORT": str(tmp_path / "report.json"), "PYTEST_ADDOPTS": ""}
    job = launch("test", "tests/gpu", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'work'}", env=env).succeed()
    report = json.loads((tmp_path / "report.json").read_text())
    assert "12 passed" in job.stdout and report["card"] == "cpu"
    assert report["tokens per second"].keys() == {"ours", "HF Trainer"}
