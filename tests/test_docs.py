import re

import pytest

from tests.support.docs import PAGES, example
from tests.support.processes import ROOT
from trainer import Task
from trainer.config import Config
from trainer.tasks.built_in import BUILT_IN
from trainer.utils.schema import flatten


@pytest.mark.needs("tasks/causal_lm", "tasks/image_classification")
def test_the_table_of_keys_is_complete_and_has_no_other():
    keys = set(flatten(Config(output="x").model_dump())) - {"model", "data"}
    for task in BUILT_IN.values():
        keys |= {f"model.{key}" for key in task.model.model_fields} | {f"data.{key}" for key in task.data.model_fields}
    table = (ROOT / "docs/reference/keys.md").read_text()
    assert set(re.findall(r"^\| `([a-z_.]+)` \|", table, re.MULTILINE)) == keys


def test_the_example_task_learns(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(example("class Line("), names)
    assert names["result"].metrics["eval/loss"] < 0.1  # the targets have a variance of 3
    assert "among the training rows" not in capsys.readouterr().err


def test_the_task_api_names_every_method_and_attribute_of_a_task():
    public = {name for name in vars(Task) if not name.startswith("_") and not isinstance(vars(Task)[name], property)}
    assert not public - set(re.findall(r"`(\w+)", (ROOT / "docs/reference/task.md").read_text()))


def anchors(page):
    """As GitHub makes them from the headings."""
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL).lower()
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in re.findall(r"(?m)^#+ (.*)", text)}


def test_links_lead_somewhere_and_every_page_has_one():
    linked = {ROOT / "README.md"}
    for page in (*PAGES, ROOT / "tests/simulated_gpu/README.md"):
        for path, anchor in re.findall(r"\]\((?!https?:)([^#)]*)#?([^)]*)\)", page.read_text()):
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), (page, path)
            assert not anchor or anchor in anchors(target), (page, path, anchor)
            linked.add(target)
    assert not set(PAGES) - linked


def test_the_pages_that_the_code_names_exist():
    files = [*ROOT.glob("trainer/**/*.py"), *ROOT.glob("benchmarks/*.py"), *ROOT.glob("recipes/*.*")]
    named = {page for file in files for page in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named and not [page for page in named if not (ROOT / page).exists()]
