import re

import pytest

from tests.support.processes import ROOT
from trainer.config import Config
from trainer.tasks.built_in import BUILT_IN
from trainer.utils.schema import flatten


@pytest.mark.needs("tasks/causal_lm", "tasks/image_classification")
def test_the_table_of_keys_is_complete_and_has_no_other():
    keys = set(flatten(Config(output="x").model_dump())) - {"model", "data"}
    for _, model, data in BUILT_IN.values():
        keys |= {f"model.{key}" for key in model.model_fields} | {f"data.{key}" for key in data.model_fields}
    assert set(re.findall(r"^\| `([a-z_.]+)` \|", (ROOT / "docs/recipes.md").read_text(), re.MULTILINE)) == keys


def test_the_example_task_learns(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/tasks.md").read_text(), re.DOTALL)[1], names)
    assert names["result"].metrics["eval/loss"] < 0.1  # the targets have a variance of 3
    assert "among the training rows" not in capsys.readouterr().err


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            assert not anchor or f"# {anchor.replace('-', ' ')}\n" in target.read_text().lower(), (page, anchor)
