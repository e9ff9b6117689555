import os
from pathlib import Path
from unittest.mock import Mock

import pytest
from ruamel.yaml import YAML

from trainer import BadInput, recipe
from trainer.cli import commands
from trainer.utils import files

CLEAN = "task: causal_lm\nmodel:\n  name: owner/model\ndata:\n  train: rows.jsonl\ntrain:\n  lr: 1e-5\n"
BOMB = "a: &a0 [1,1,1,1,1,1,1,1,1]\n" + "".join(f"k{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12))


def load(tmp_path, text, *overrides):
    path = tmp_path / "mine.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return recipe.load(path, overrides)


@pytest.mark.parametrize("name", files.shipped("recipes"))
def test_a_shipped_recipe_loads_and_so_does_its_resolved_form(name, tmp_path):
    config = recipe.load(name)
    assert config.output == f"runs/{name}"
    YAML().dump(recipe.resolved(config), tmp_path / "again.yaml")
    assert recipe.load(tmp_path / "again.yaml") == config


def test_the_defaults_are_the_documented_ones(tmp_path):
    config = load(tmp_path, CLEAN)
    assert (config.train.lr, config.train.batch_size, config.train.clip, config.train.keep) == (1e-5, 32, 1.0, 2)
    assert (config.data["eval"], config.data["max_length"], config.hardware.timeout_s) == (0, 1024, 600)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n\r\n"),
        "---\n# a title\n" + CLEAN + "plan:\nwandb:\n",
        CLEAN.replace("train:\n  lr", "Train:\n  LR").replace("name", "Name").replace("causal_lm", "Causal_LM"),
        CLEAN.replace("train:\n  lr: 1e-5", "train.lr: '0.00001'"),
        CLEAN + "plan: {precision: AUTO, checkpointing: auto}\n",
    ],
)
def test_a_recipe_as_people_save_it_reads_like_a_clean_one(tmp_path, text):
    assert load(tmp_path, text).model_dump() == load(tmp_path, CLEAN).model_dump()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lrr=1", "train.lrr is not a key. Did you mean lr?"),
        ("lr=1", "Did you mean train.lr?"),
        ("model.lora=4", "model.lora is not a key. Did you mean lora_rank?"),
        ("learning_rate=1", "That name is HF Trainer's: here, set train.lr."),
        ("train.gradient_accumulation_steps=4", "here, set train.batch_size"),
        ("train.per_device_train_batch_size=4", "the planner chooses plan.micro_batch"),
        ("model.load_in_4bit=true", "here, set model.quantize=nf4"),
        ("train.lr=fast", "train.lr is 'fast'"),
        ("train.lr=.nan", "train.lr"),
        ("train.batch_size=true", "train.batch_size is True, but it should be a number"),
        ("train.batch_size=0", "train.batch_size"),
        ("data.eval=-1", "data.eval"),
        ("data.eval=1.5", "data.eval is 1.5, but it should be a count of rows to hold out, a fraction below 1, or"),
        ("data={eval: 0.1, streaming: true}", "a stream has no length"),
        ("data.train=[]", "data.train is [], but it should be a source"),
        ("data.train=[3]", "data.train lists 3"),
        ("data.train.wieght=2", "data.train.wieght is not a key. Did you mean weight?"),
        ("data.train.weight=1e12", "less than or equal to 10000"),
        ("data.train.weight=0", "data.train.weight is 0"),
        ("data.train.columns.question=prompt", "data.train.columns is 'question', but it should be one of 'prompt'"),
        ("data.eval={path: 'o/n:test', split: test}", "names a split, and so does data.eval.split"),
        ("plan.precision=fp8", "plan.precision"),
        ("plan={engine: accelerate, zero_stage: 2}", "plan.engine=accelerate and plan.zero_stage=2 contradict"),
        ("plan={offload: all, zero_stage: 2}", "plan.offload=all contradict"),
        pytest.param("task=causal-lm", "Did you mean causal_lm?", marks=pytest.mark.needs("tasks/causal_lm")),
        ("model.name=./nowhere", "model.name"),
        ("deepspeed=nowhere.json", "nowhere.json cannot be read"),
        ("train.lr", "Write key=value"),
    ],
)
def test_a_bad_override_is_named(tmp_path, override, message):
    with pytest.raises(BadInput) as error:
        load(tmp_path, CLEAN, override)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "  lr: 2\n", "duplicate key"),
        (CLEAN + "train.lr: 2\n", "train.lr is set twice"),
        (CLEAN.replace("  lr", "\tlr"), "line 7"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        ("- a list\n", "should hold keys"),
        ("task: causal_lm\n", "model.name is missing"),
        (CLEAN + "output: !!python/object/apply:os.getcwd []\n", "constructor"),
        (CLEAN + "output: 2026-13-45\n", "month"),
        (BOMB, "more than 10,000 values"),
        ("a: &a [*a]\n", "nested"),
        ("a: " + "[" * 5000 + "]" * 5000, "nested"),
        ("#" * 70_000, "64 KiB"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        load(tmp_path, text)


def test_inputs_are_relative_to_the_recipe_and_overrides_to_the_working_directory(tmp_path):
    config = load(tmp_path, CLEAN, "data.eval=held.csv", "output=007")
    assert config.data["train"] == str(tmp_path / "rows.jsonl")
    assert (config.data["eval"], config.output) == (str(Path.cwd() / "held.csv"), "007")


def test_paths_inside_lists_and_mappings_are_relative_to_the_recipe(tmp_path):
    (tmp_path / "folder").mkdir()
    sources = "[a.jsonl, folder, 'o/n:train[:9]', {Path: folder, columns: {prompt: My.Question}}]"
    config = load(tmp_path, CLEAN.replace("rows.jsonl", sources + "\n  eval: {path: b.csv}"))
    mapped = {"Path": str(tmp_path / "folder"), "columns": {"prompt": "My.Question"}}
    assert config.data["train"] == [str(tmp_path / "a.jsonl"), str(tmp_path / "folder"), "o/n:train[:9]", mapped]
    assert config.data["eval"] == [{"path": str(tmp_path / "b.csv")}]
    assert recipe.load({"data": {"train": ["why not?", 3]}}).data["train"] == ["why not?", 3]


@pytest.mark.parametrize(
    ("written", "override", "expected"),
    [
        ("{path: o/n, name: c}", "data.train=/a.jsonl", "/a.jsonl"),
        ("[a.jsonl, b.jsonl]", "data.train=/[ab].jsonl", "/[ab].jsonl"),
        ("{path: o/n, name: c}", "data.train={path: o/m}", [{"path": "o/m"}]),
        ("{path: o/n, name: c}", "data.train.path=o/m", [{"path": "o/m", "name": "c"}]),
        ("o/n", "data.train.split=train[:9]", [{"path": "o/n", "split": "train[:9]"}]),
        ("o/n", "data.train=[/a.txt, {path: b.txt}]", ["/a.txt", {"path": str(Path.cwd() / "b.txt")}]),
        ("o/n", "data.train=o/m:train[:9]", "o/m:train[:9]"),
    ],
)
def test_a_source_is_replaced_or_changed_on_the_command_line(tmp_path, written, override, expected):
    assert load(tmp_path, CLEAN.replace("rows.jsonl", written), override).data["train"] == expected


def test_classes_adapters_and_templates_are_relative_to_the_recipe_and_arguments_keep_their_spelling(tmp_path):
    for name in ("lora", "chat.jinja"):
        (tmp_path / name).touch()
    text = "model: {adapter: lora, chat_template: chat.jinja, config: {Rope: {a: 1}}}\n"
    text += "train: {optimizer: 'own.py:Lion', optimizer_args: {Beta: 1}}"
    config = load(tmp_path, text, "train.optimizer_args.Eps=2", "model.config.Rope.B=2", "model.revision=1e5")
    paths = {"adapter": str(tmp_path / "lora"), "chat_template": str(tmp_path / "chat.jinja")}
    assert config.model == paths | {"config": {"Rope": {"a": 1, "B": 2}}, "revision": "1e5"}
    assert (config.train.optimizer, config.train.optimizer_args) == (f"{tmp_path}/own.py:Lion", {"Beta": 1, "Eps": 2})


def test_a_tasks_own_mappings_arrive_as_they_were_written():
    own = {"weights": {0: 1.0, 1: 5.0}, "Freeze": {"enc.L1": True}}
    assert recipe.load({"data": own}, ["data.more.a.b=1"]).data == own | {"more": {"a": {"b": 1}}}


def test_null_drops_a_deepspeed_config():
    assert recipe.load({"deepspeed": {"bf16": {"enabled": True}}}, ["deepspeed=null"]).deepspeed == {}


@pytest.mark.parametrize(
    ("key", "value", "stored"),
    [
        ("password", 123456, "***"),
        ("clientSecret", "abc", "***"),
        ("AWS_SECRET_ACCESS_KEY", "abc", "***"),
        ("token", "abc", "***"),
        ("headers", {"X-Api-Key": "abc", "Accept": "text/csv"}, {"X-Api-Key": "***", "Accept": "text/csv"}),
        ("headers", ["Authorization: Basic abc"], ["Authorization: ***"]),
        ("url", "https://host/x?X-Amz-Signature=abc&part=2", "https://host/x?X-Amz-Signature=***&part=2"),
        ("url", "postgres://me:p@ss@host/db", "postgres://***@host/db"),
        ("dsn", "host=db password=abc user=me", "host=db password=*** user=me"),
        ("fetch", "get --token abcdefgh --split validation", "get --token *** --split validation"),
        ("eos_token", "END", "END"),
        ("new_token", "<plan>", "<plan>"),
        ("max_token", 5, 5),
        ("text_key", "body", "body"),
        ("model_key", "resnet50_imagenet_v2", "resnet50_imagenet_v2"),
        ("roboflow_key", "Zq81hTx0Pw77LmnB42aa", "***"),
        ("key", "3f2b8c1e-77aa-4d10-9c3e-5b1f0a9d2e47", "***"),
        ("use_auth", True, True),
    ],
)
def test_secrets_are_known_by_their_names_and_other_text_stays(key, value, stored):
    assert recipe.resolved(recipe.load({"data": {key: value}}))["data"] == {key: stored}


def test_a_secret_is_not_quoted_in_a_refusal():
    with pytest.raises(BadInput, match=r"train\.lr is 'https://\*\*\*@host") as refusal:
        recipe.load({"train": {"lr": f"https://me:{'s3cret' * 20}@host"}})
    assert "s3cret" not in str(refusal.value)


def test_a_secret_is_not_quoted_in_a_traceback(monkeypatch):
    def fail(arguments):
        raise ConnectionError(f"{recipe.load({'data': {'password': 's3cret-word'}}).data['password']} was rejected")

    monkeypatch.setattr(commands, "_dispatch", fail)
    monkeypatch.setattr(commands, "libraries", Mock())  # which would change this process's loggers
    monkeypatch.setattr("os.environ", dict(os.environ))
    with pytest.raises(SystemExit, match=r"ConnectionError: \*\*\* was rejected"):
        commands.main()


def test_secrets_are_not_resolved():
    data = {"api_key": "abc", "url": "https://me:pass@host/x", "note": "hf_" + "a" * 34, "pad_token": "<pad>"}
    stored = recipe.resolved(recipe.load({"data": data}))["data"]
    assert stored == {"api_key": "***", "url": "https://***@host/x", "note": "***", "pad_token": "<pad>"}
