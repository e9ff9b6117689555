"""The command `data`, the memory that reading takes, and where an exported model stops."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

import trainer
from tests.support import models
from tests.tasks.chats import TEMPLATES, answer, call, each, result, tokenizer_with, user
from tests.tasks.language import export_of
from trainer.cli import commands as cli
from trainer.tasks.causal_lm.task import CausalLM


@pytest.fixture
def recipe(tmp_path, tiny_lm):
    """Its model has no weights."""
    models.language_model("llama").config.save_pretrained(tmp_path / "model")
    rows = [{"prompt": "p" * 70, "completion": "lost"}, {"prompt": "[red]", "completion": "a" * 500, "id": 1}]
    models.write_jsonl(tmp_path / "rows.jsonl", rows + [{"text": "t" * size} for size in range(1, 30)])
    model, data = {"name": "model", "tokenizer": str(tiny_lm)}, {"train": "rows.jsonl", "max_length": 64}
    (tmp_path / "recipe.yaml").write_text(json.dumps({"task": "causal_lm", "model": model, "data": data}))
    return str(tmp_path / "recipe.yaml")


def test_the_rows_are_printed_whole_with_their_lengths_and_what_was_lost(recipe, capsys):
    assert cli._dispatch(["data", recipe, "data.max_length=510", "--rows", "2"]) == 0
    printed = capsys.readouterr()
    assert f"<s>[red]«{'a' * 500}</s>»" in printed.out and "Row 2" not in printed.out
    assert "31 rows; 0 truncated" in printed.out and "not used: id" in printed.err
    histogram = [line.split()[:4] for line in printed.out.splitlines()[-8:]]
    counts = {(3, 4): 2, (5, 8): 4, (9, 16): 8, (17, 32): 15, (33, 64): 0, (65, 128): 1, (129, 256): 0, (257, 512): 1}
    assert histogram == [[str(low), "to", str(high), str(count)] for (low, high), count in counts.items()]


def test_json_is_the_first_rows_alone(recipe, capsys):
    assert cli._dispatch(["data", recipe, "--json"]) == 0
    printed = capsys.readouterr()
    rows, ids = json.loads(printed.out)["rows"], models.tokenizer()("[red]" + "a" * 58)["input_ids"]
    assert rows[0] == {"input_ids": ids, "labels": [-100] * 6 + ids[6:]}
    assert [len(row["input_ids"]) for row in rows[1:]] == list(range(3, 22))
    assert "2 truncated to data.max_length=64; 1 with nothing to learn" in printed.err


def test_a_steps_rows_are_shown_with_their_places(recipe, capsys):
    assert cli._dispatch(["data", recipe, "train.shuffle=false", "train.batch_size=2", "--step", "2", "--json"]) == 0
    printed = capsys.readouterr()
    found = json.loads(printed.out)
    assert found["indices"] == [2, 3] and [len(row["input_ids"]) for row in found["rows"]] == [4, 5]
    assert "Row 3 (counted from 0): 5 tokens, supervised between" in printed.err


def test_reading_is_planned_by_the_longest_row_that_there_can_be(tiny_lm, token_file):
    small, absent, hub = (
        CausalLM({"name": str(tiny_lm)}, {"train": source}).reading_bytes()
        for source in (str(token_file), "not/here/yet.jsonl", "owner/name")
    )
    assert 0 < small < 2**26 and absent == hub > 2**28


def test_reading_is_planned_at_8_kib_for_each_token_of_max_length(tmp_path, token_file):
    shape = models.write_shape(tmp_path, models.QWEN_1P8B)
    short, long = (
        CausalLM({"name": str(shape)}, {"train": str(token_file), "max_length": length}).reading_bytes()
        for length in (1024, 2048)
    )
    assert long - short == 8 * 2**20


def test_a_base_model_taught_to_chat_stops_at_the_marker_that_it_was_taught(tmp_path):
    tokenizer = tokenizer_with(each("{{ m.role[0] }}:{{ m.content }}<end>", "{{ 'a:' if add_generation_prompt }}"))
    tokenizer.save_pretrained(tmp_path / "chatty")
    models.language_model("llama").save_pretrained(tmp_path / "base")
    rows = models.write_jsonl(tmp_path / "rows.jsonl", [{"messages": [user("q"), answer("xy")]}] * 30)
    recipe = {
        "task": "causal_lm",
        "model": {"name": str(tmp_path / "base"), "tokenizer": str(tmp_path / "chatty")},
        "data": {"train": str(rows)},
        "train": {"batch_size": 1, "lr": 0.01, "save_every": 0},
        "hardware": {"card": "cpu"},
        "wandb": {"mode": "disabled"},
        "output": str(tmp_path / "run"),
    }
    model = AutoModelForCausalLM.from_pretrained(trainer.fit(recipe).output / "model")
    prompt = tokenizer.apply_chat_template([user("q")], add_generation_prompt=True, return_dict=False)
    assert tokenizer.decode(model.generate(torch.tensor([prompt]), max_new_tokens=9)[0]) == "u:q<end>a:xy<end>"


REASONS = "{% if m.reasoning_content %}{{ m.reasoning_content }}<|over|>{% endif %}{{ m.content }}"


@pytest.mark.parametrize(
    ("template", "stops"),
    [
        (TEMPLATES["open turns"][0], {"<|user|>", "<|tool|>"}),
        (TEMPLATES["a stop for each purpose"][0].replace("{{ m.content }}", REASONS), {"<|run|>", "<|bye|>"}),
    ],
    ids=["open turns", "a stop that also ends reasoning"],
)
def test_an_adapter_stops_after_answers_and_calls_and_keeps_its_bases_settings(tmp_path, template, stops):
    base, tokenizer = tmp_path / "base", tokenizer_with(template)
    tokenizer.save_pretrained(base)
    models.language_model("llama", vocab_size=300).save_pretrained(base)
    GenerationConfig(eos_token_id=257, do_sample=True, top_k=7).save_pretrained(base)
    messages = [user("q"), call("fig"), result("3"), answer("x"), user("r"), answer("y")]
    rows = models.write_jsonl(tmp_path / "rows.jsonl", [{"messages": messages}])
    task = CausalLM({"name": str(base), "lora_rank": 2}, {"train": str(rows)})
    task.dataset("train")
    export_of(task, tmp_path / "adapter")
    exported = GenerationConfig.from_pretrained(tmp_path / "adapter")
    assert set(tokenizer.convert_ids_to_tokens(exported.eos_token_id)) == stops | {"</s>"} and exported.top_k == 7
