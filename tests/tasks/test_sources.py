"""Lists of sources, their weights and columns, long texts, chats from instructions, and streams."""

import json
import random
import shutil
import tracemalloc
from collections import Counter, deque
from datetime import datetime
from itertools import islice
from types import SimpleNamespace

import datasets
import pytest
from tokenizers import ByteLevelBPETokenizer, SentencePieceBPETokenizer, Tokenizer
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

import trainer
from tests.support import models
from tests.tasks.chats import answer, each, user
from tests.tasks.language import export_of
from trainer import BadInput
from trainer.cli import commands as cli
from trainer.tasks.causal_lm.encode import Encoder
from trainer.tasks.causal_lm.task import CausalLM

TEMPLATE = each("{{ m.role[0] }}:{{ m.content }}<end>", "{{ 'a:' if add_generation_prompt }}")
whole_and_streamed = pytest.mark.parametrize("streaming", [False, True], ids=["whole", "streamed"])


def texts(task, split="train"):
    return [task.text.tokenizer.decode(row["input_ids"], skip_special_tokens=True) for row in task.dataset(split)]


def numbered(folder, letter, count):
    return str(models.write_jsonl(folder / f"{letter}.jsonl", [{"text": f"{letter}{n}"} for n in range(count)]))


def recipe_of(model, output, data, **train):
    return {
        "task": "causal_lm",
        "model": {"name": str(model)},
        "data": data,
        "train": {"batch_size": 4, "lr": 0.01, "shuffle": False, "max_steps": 5} | train,
        "hardware": {"card": "cpu"},
        "plan": {"precision": "fp32", "engine": "accelerate"},
        "wandb": {"mode": "disabled"},
        "output": str(output),
    }


def losses(output):
    lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return [line[key] for line in lines for key in ("train/loss", "eval/loss") if key in line]


@whole_and_streamed
def test_a_weight_repeats_rows_but_never_those_that_are_held_out(tiny_lm, tmp_path, streaming):
    weights = {"a": 3, "b": 0.5, "c": 1}
    sources = [{"path": numbered(tmp_path, letter, 100), "weight": weight} for letter, weight in weights.items()]
    task = CausalLM({"name": str(tiny_lm)}, {"train": sources, "eval": 27, "streaming": streaming})
    held, order = texts(task, "eval"), texts(task)
    times = Counter(order)
    assert len(set(held)) == 27 and {text[0] for text in held} == set("abc") and not times.keys() & held
    rest = {letter: [f"{letter}{n}" for n in range(100) if f"{letter}{n}" not in held] for letter in weights}
    assert [{times[text] for text in rest[letter]} for letter in weights] == [{3}, {0, 1}, {1}]
    assert sum(times[text] for text in rest["b"]) == pytest.approx(len(rest["b"]) / 2, abs=0.5)
    assert order == texts(task)
    if streaming:
        assert Counter(text[0] for text in order[:45]) == {"a": 30, "b": 5, "c": 10}


@whole_and_streamed
def test_a_file_that_is_evaluated_on_is_left_out_of_the_folder_that_is_trained_on(tiny_lm, tmp_path, streaming):
    _, test = numbered(tmp_path, "a", 2), numbered(tmp_path, "t", 1)
    for train, rows in ((tmp_path, ["a0", "a1"]), (tmp_path / "*.jsonl", ["a0", "a1"]), (test, ["t0"])):
        task = CausalLM({"name": str(tiny_lm)}, {"train": str(train), "eval": test, "streaming": streaming})
        assert (texts(task), texts(task, "eval")) == (rows, ["t0"])


@pytest.mark.parametrize(("fraction", "count"), [(0.25, 10), (0.001, 1)])
def test_a_fraction_holds_out_the_rows_of_its_count(tiny_lm, tmp_path, fraction, count):
    path = numbered(tmp_path, "a", 40)
    by_fraction, by_count = (CausalLM({"name": str(tiny_lm)}, {"train": path, "eval": n}) for n in (fraction, count))
    assert texts(by_fraction, "eval") == texts(by_count, "eval") and len(texts(by_fraction)) == 40 - count


def test_mapped_columns_decide_the_format_and_the_others_are_named(tiny_lm, tmp_path, capsys):
    row = {"Q.1": "q", "chosen": "good", "rejected": "bad", "prompt": "old", "messages": [user("x"), answer("y")]}
    path = str(models.write_jsonl(tmp_path / "a.jsonl", [row]))

    def read(**columns):
        return texts(CausalLM({"name": str(tiny_lm)}, {"train": {"path": path, "columns": columns}}))

    assert read(prompt="Q.1", completion="chosen") == ["qgood"]
    assert "not used: rejected, prompt, messages" in capsys.readouterr().err
    assert read(text="q.1", system="absent") == ["q"]
    assert "in 1 row, there is no column absent for system" in capsys.readouterr().err
    with pytest.raises(BadInput, match=r"line 1: there is no column anser for completion.* Q\.1, chosen"):
        read(prompt="Q.1", completion="anser")


@pytest.mark.parametrize("length", [6, 7, 8, 14, 15, 40])
def test_every_token_of_a_split_text_is_learnt_once(tiny_lm, tmp_path, length):
    text = "abcdefghijklmnopqrstuvwxyz0123456789ABCD"[:length]
    path = str(models.write_jsonl(tmp_path / "a.jsonl", [{"text": text}, {"prompt": "p", "completion": text * 2}]))
    task = CausalLM({"name": str(tiny_lm)}, {"train": path, "max_length": 8, "long_text": "split"})
    *rows, cut = task.dataset("train")
    assert all(row["input_ids"][0] == 256 and len(row["input_ids"]) <= 8 for row in rows)
    assert task.text.decode([label for row in rows for label in row["labels"][1:].tolist()]) == text + "</s>"
    assert task.text.decode(cut["input_ids"].tolist()) == "<s>pabcdef"


@pytest.mark.parametrize("kind", [ByteLevelBPETokenizer, SentencePieceBPETokenizer])
@pytest.mark.parametrize("words", ["So|it| goes,|  and|\n\n| so on:| 12| é. ", "天是蓝|的。|海也|是、|很深|\n\n|</s>"])
def test_a_long_text_is_tokenized_in_pieces_and_has_the_tokens_that_it_has_at_once(kind, words, monkeypatch):
    text, backend = "".join(random.Random(0).choices(words.split("|"), k=8000)) + ".", kind()
    backend.train_from_iterator([text[:300], "."], 300, special_tokens=["</s>", "<unk>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(backend.to_str()), eos_token="</s>")
    encoder, expected = Encoder(tokenizer, 100, splits_text=True), tokenizer(text + "</s>")["input_ids"]
    monkeypatch.setattr("trainer.tasks.causal_lm.encode.PIECE_CHARACTERS", 200)
    tokenize, lengths = encoder._without_offsets, []
    encoder._without_offsets = lambda piece: lengths.append(len(piece)) or tokenize(piece)
    rows = [ids for ids, _ in encoder.fit(encoder.encode({"text": text}))]
    assert rows == [expected[start : start + 100] for start in range(0, len(expected) - 1, 99)]
    assert max(lengths) < 1000


def test_instructions_go_through_a_named_template_which_the_export_carries(tiny_lm, tmp_path, capsys):
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    rows = [
        {"instruction": "i", "input": "c", "output": "o", "system": "s", "history": [["h", "r"]]},
        {"prompt": "p", "completion": "c"},
    ]
    model = {"name": str(tiny_lm), "chat_template": str(tmp_path / "chat.jinja")}
    data = {"train": str(models.write_jsonl(tmp_path / "a.jsonl", rows))}
    assert texts(CausalLM(model, data))[1] == "pc" and "data.as_chat=true" in capsys.readouterr().out
    task = CausalLM(model, data | {"as_chat": True})
    first, second = task.dataset("train")
    export_of(task, tmp_path / "model")
    assert "as_chat" not in capsys.readouterr().out
    exported = AutoTokenizer.from_pretrained(tmp_path / "model")
    chat = [{"role": "system", "content": "s"}, user("h"), answer("r"), user("i\n\nc"), answer("o")]
    assert first["input_ids"].tolist() == exported.apply_chat_template(chat, return_dict=False)
    assert exported.decode(second["labels"][second["labels"] != -100]) == "c<end>"
    from_folder = CausalLM(model | {"chat_template": str(tmp_path / "model")}, data)
    assert exported.chat_template == from_folder.text.tokenizer.chat_template == TEMPLATE


def test_a_key_that_does_nothing_for_a_kind_of_row_says_so(tiny_lm, tmp_path, capsys):
    rows = [{"text": "a"}, {"input_ids": list(range(30))}]
    data = {"train": str(models.write_jsonl(tmp_path / "a.jsonl", rows)), "max_length": 20}
    CausalLM({"name": str(tiny_lm)}, data | {"as_chat": True, "long_text": "split"}).dataset("train")
    printed = capsys.readouterr()
    assert "as_chat is not used for its input_ids and text rows" in printed.err
    assert "long_text=split applies only to `text` rows" in printed.out


def test_a_template_that_is_absent_or_for_another_tokenizer_is_named(tiny_lm, tmp_path):
    model = {"name": str(tiny_lm), "chat_template": str(tmp_path / "chat.jinja")}
    with pytest.raises(BadInput, match=r"model\.chat_template: .* no such file"):
        CausalLM(model, {"train": "unused"}).plan_warnings()
    (tmp_path / "chat.jinja").write_text(TEMPLATE.replace("<end>", "<|im_end|>"))
    assert "writes <|im_end|>" in CausalLM(model, {"train": "unused"}).plan_warnings()[-1]


def test_a_mapped_source_resumes_after_it_has_moved(tiny_lm, tmp_path):
    path = numbered(tmp_path, "a", 9)
    trainer.fit(recipe_of(tiny_lm, tmp_path / "run", {"train": {"path": path, "weight": 2}}, max_steps=1))
    moved = shutil.move(path, str(tmp_path / "moved.jsonl"))
    recipe = recipe_of(tiny_lm, tmp_path / "run", {"train": {"path": moved, "weight": 2}}, max_steps=2)
    with pytest.raises(BadInput, match="other rows"):
        trainer.fit(recipe, overrides=["data.train.weight=3"])
    assert trainer.fit(recipe).steps == 2


def test_a_streamed_file_that_changes_past_its_first_rows_is_noticed(tiny_lm, tmp_path):
    recipe = recipe_of(
        tiny_lm, tmp_path / "run", {"train": numbered(tmp_path, "a", 99), "streaming": True}, max_steps=1
    )
    trainer.fit(recipe)
    numbered(tmp_path, "a", 100)
    with pytest.raises(BadInput, match=r"data\.train"):
        trainer.fit(recipe)


def test_a_template_that_writes_the_date_resumes_on_another_day_but_not_on_other_rows(tiny_lm, tmp_path, monkeypatch):
    def fit_on(day, question):
        today = SimpleNamespace(now=lambda: datetime(2030, 1, day))
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", today)
        path = models.write_jsonl(tmp_path / f"{day}.jsonl", [{"messages": [user(question), answer("a")]}] * 4)
        recipe = recipe_of(tiny_lm, tmp_path / "run", {"train": str(path)}, max_steps=1)
        return trainer.fit(recipe, overrides=[f"model.chat_template={tmp_path / 'chat.jinja'}"])

    (tmp_path / "chat.jinja").write_text("{{ strftime_now('%-d') }}" + TEMPLATE)
    assert fit_on(9, "q").steps == fit_on(10, "q").steps == 1
    with pytest.raises(BadInput, match=r"data\.train"):
        fit_on(11, "r")


def test_a_streamed_run_equals_the_rows_read_whole_across_a_crash(tiny_lm, tmp_path):
    rows = models.token_rows(90)
    held, rest, every = (
        str(models.write_jsonl(tmp_path / f"{name}.jsonl", part))
        for name, part in (("held", rows[:5]), ("rest", rows[5:]), ("every", rows))
    )
    train = {"batch_size": 20, "max_steps": 9, "schedule": "constant", "save_every": 2, "eval_every": 2}
    whole = recipe_of(tiny_lm, tmp_path / "whole", {"train": rest, "eval": held}, **train | {"max_steps": 5})
    one = recipe_of(tiny_lm, tmp_path / "one", {"train": every, "eval": 5, "streaming": True}, **train)
    two = recipe_of(tiny_lm, tmp_path / "two", {"train": rest, "eval": held, "streaming": True}, **train)

    def crash(metrics):
        if metrics["step"] == 3:
            raise KeyError

    trainer.fit(whole)
    for recipe in (one, two):
        with pytest.raises(KeyError):
            trainer.fit(recipe, on_step=crash)
        assert trainer.fit(recipe).steps == 5  # where the stream ends
    for name in ("one", "two"):
        assert losses(tmp_path / name) == pytest.approx(losses(tmp_path / "whole"), abs=1e-4)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_stream_holds_no_rows_and_caches_none(tiny_lm, tmp_path, monkeypatch, suffix):
    table, path = datasets.Dataset.from_dict({"text": ["word " * 40] * 1500}), tmp_path / f"a.{suffix}"
    (table.to_json if suffix == "jsonl" else table.to_parquet)(path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    rows = CausalLM({"name": str(tiny_lm)}, {"train": str(path), "streaming": True}).dataset("train")
    tracemalloc.start()
    read = deque(enumerate(rows, 1), maxlen=1)[0][0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert read == 1500 and peak < 200_000 and not (tmp_path / "cache").exists()  # the texts alone are 370 kB


def test_a_stream_says_what_it_loses_as_it_comes_and_its_export_stops(tiny_lm, tmp_path, capsys):
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    good, lost = ({"messages": [user(text), answer("a")]} for text in ("q", "q" * 50))
    path = models.write_jsonl(tmp_path / "a.jsonl", [good, good, lost, good | {"id": 1}, good, good])
    path.write_text(path.read_text() + "{never read")
    model = {"name": str(tiny_lm), "chat_template": str(tmp_path / "chat.jinja")}
    task = CausalLM(model, {"train": str(path), "streaming": True, "max_length": 20})
    assert len(list(islice(task.dataset("train"), 4))) == 4
    printed = capsys.readouterr()
    assert "4 rows; 1 truncated to data.max_length=20; 1 with nothing" in printed.out and "used: id" in printed.err
    export_of(task, tmp_path / "model")
    assert "so far: 5 rows" in capsys.readouterr().out
    assert GenerationConfig.from_pretrained(tmp_path / "model").eos_token_id == [258, 257]


def test_the_command_data_reads_only_the_start_of_a_stream(tiny_lm, tmp_path, capsys):
    path = numbered(tmp_path, "a", 1200)
    with open(path, "a") as file:  # noqa: PTH123
        file.write("{never read")
    recipe = recipe_of(tiny_lm, tmp_path / "run", {"train": path, "streaming": True, "eval": 2})
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    assert cli._dispatch(["data", str(tmp_path / "recipe.yaml"), "--json", "--rows", "70"]) == 0
    printed, tokenizer = capsys.readouterr(), models.tokenizer()
    shown = [tokenizer.decode(row["input_ids"]) for row in json.loads(printed.out)["rows"]]
    assert shown == [f"<s>a{n}</s>" for n in range(2, 72)] and "start of data.train: 1,000 rows" in printed.err
