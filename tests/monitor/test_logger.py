import sys

import pytest

import trainer
from tests.support.tasks import Nested
from trainer.core import loop


@pytest.mark.parametrize(("keys", "warnings"), [({}, 0), ({"project": "mine"}, 1), ({"mode": "disabled"}, 0)])
def test_without_its_wandb_file_a_run_says_so_only_if_the_recipe_asks(tmp_path, monkeypatch, capsys, keys, warnings):
    monkeypatch.setitem(sys.modules, "trainer.monitor.wandb", None)
    assert trainer.fit({"wandb": keys, "train": {"max_steps": 1}, "output": tmp_path}, Nested()).steps == 1
    assert capsys.readouterr().err.count("wandb is not used") == warnings


def test_measured_memory_above_the_prediction_is_warned_of_once(tmp_path, capsys):
    class Hoarding(Nested):
        def build_model(self):
            self.hoard = getattr(self, "hoard", b"") + b"x" * 2**29
            return super().build_model()

    result = trainer.fit({"wandb": {"mode": "disabled"}, "train": {"epochs": 2}, "output": tmp_path}, Hoarding())
    assert result.metrics["memory/host_gib"] == pytest.approx(result.plan.host.peak_gib + 1, abs=0.5)
    assert capsys.readouterr().err.count("is above the predicted") == 1


@pytest.mark.parametrize(("rate", "shown"), [(0.27, " 0.27 rows/s"), (1234.4, " 1,234 rows/s")])
def test_the_progress_line_keeps_the_decimals_of_a_slow_run(tmp_path, monkeypatch, capsys, rate, shown):
    step_metrics = loop.step_metrics
    monkeypatch.setattr(loop, "step_metrics", lambda *args: step_metrics(*args) | {"train/rows_per_second": rate})
    trainer.fit({"wandb": {"mode": "disabled"}, "train": {"max_steps": 1}, "output": tmp_path}, Nested())
    assert shown in capsys.readouterr().out.split("step 1/1  loss")[1]
