"""recipes/dpo.py against TRL's DPOTrainer, on the same pairs and from the same adapter."""

import json
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import trainer
from tests.support import models, reference
from tests.support.processes import ROOT, fit_many
from trainer import BadInput, recipe
from trainer.cli import data as data_command
from trainer.core.torch_utils import seed_everything
from trainer.tasks.loading import load_task

TEXTS = [
    ("Is ice cold?", " Yes.", " No, it is hot, as all can tell."),
    ("Two and two:", " four, of course", " five"),
    ("Name a colour.", " Red", " Reed"),
    ("A much longer question than the others?", " Quite so.", " No."),
    ("Up?", " Down it goes.", " Left"),
]
STEPS, BATCH, LR, BETA = 4, 3, 5e-3, 0.2


def turn(role, content):
    return [{"role": role, "content": content}]


def pairs(form):
    rows = TEXTS
    if "chat" in form:
        rows = [(turn("user", p), turn("assistant", c), turn("assistant", r)) for p, c, r in rows]
    if "implicit" in form:
        return [{"chosen": p + c, "rejected": p + r} for p, c, r in rows]
    return [{"prompt": p, "chosen": c, "rejected": r} for p, c, r in rows]


def recipe_of(model, folder, rows, **keys):
    return {
        "task": f"{ROOT}/recipes/dpo.py:DPO",
        "model": {"name": str(model), "lora_rank": 4, "beta": BETA},
        "data": {"train": str(models.write_jsonl(folder / "pairs.jsonl", rows)), "max_length": 128},
        "train": {"batch_size": BATCH, "max_steps": STEPS, "lr": LR, "schedule": "constant", "warmup_steps": 0}
        | {"shuffle": False, "weight_decay": 0, "save_every": 0},
        "plan": {"precision": "fp32"},
        "hardware": {"card": "cpu"},
        "wandb": {"mode": "disabled"},
        "output": str(folder / "run"),
    } | keys


def trl_losses(config, rows):
    """Both start from the adapter that the run's seed gives."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    config = recipe.load(config)
    task = load_task(config)
    seed_everything(config.train.seed)
    start = task.build_model().state_dict()
    peer = trl.DPOTrainer(
        AutoModelForCausalLM.from_pretrained(config.model["name"]),
        args=trl.DPOConfig(
            output_dir=f"{config.output}-trl",
            per_device_train_batch_size=BATCH,
            max_steps=STEPS,
            learning_rate=LR,
            lr_scheduler_type="constant",
            beta=BETA,
            max_length=config.data["max_length"],
            train_sampling_strategy="sequential",
            gradient_checkpointing=False,
            bf16=False,
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        ),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=models.tokenizer(),
        peft_config=LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    peer.model.load_state_dict(start)
    peer.train()
    losses = [line["loss"] for line in peer.state.log_history if "loss" in line]
    assert len(losses) == STEPS and losses[-1] < 0.6, "it must have learned, or any two would agree"
    return losses


def losses_of(config):
    return [line["train/loss"] for line in reference.metrics(Path(config["output"]))]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("form", "kind", "max_length"),
    [("text", "llama", 44), ("implicit text", "bloom", 128), ("chat", "gpt2", 128), ("implicit chat", "llama", 128)],
)
def test_the_losses_are_trls(form, kind, max_length, tmp_path):
    """The first cuts a pair, bloom's rows are padded, and gpt2 has dropout."""
    models.language_model(kind, **{"resid_pdrop": 0.1} if kind == "gpt2" else {}).save_pretrained(tmp_path / "model")
    models.tokenizer().save_pretrained(tmp_path / "model")
    config = recipe_of(tmp_path / "model", tmp_path, pairs(form))
    config["data"]["max_length"] = max_length
    trainer.fit(config, overrides={"plan.micro_batch": 128})
    assert losses_of(config) == pytest.approx(trl_losses(config, pairs(form)), abs=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_two_ranks_give_trls_losses_on_both_engines(tiny_lm, tmp_path):
    plans = [{"engine": "accelerate"}, {"zero_stage": 3, "checkpointing": True}]
    configs = [
        recipe_of(tiny_lm, tmp_path, pairs("chat"), output=str(tmp_path / str(n)), plan={"precision": "fp32"} | plan)
        for n, plan in enumerate(plans)
    ]
    fit_many(tmp_path, 2, configs)
    expected = trl_losses(configs[0], pairs("chat"))
    for config in configs:
        assert losses_of(config) == pytest.approx(expected, abs=1e-4)


def shown(config, folder, capsys):
    (folder / "recipe.yaml").write_text(json.dumps(config))
    data_command.show(str(folder / "recipe.yaml"), [], 20, as_json=True)
    printed = capsys.readouterr()
    return json.loads(printed.out)["rows"], " ".join(printed.err.split())


def test_what_is_cut_left_out_or_not_used_is_said(tiny_lm, tmp_path, capsys):
    rows = [
        {"prompt": "a" * 60, "chosen": "b" * 60, "rejected": "c" * 60, "score": 3},  # each text fits
        {"prompt": "a", "chosen": "b", "rejected": "c" * 200},
        {"prompt": "a" * 200, "chosen": "b", "rejected": "c"},
        {"prompt": "a", "chosen": "b", "rejected": "b"},
    ]
    rows, said = shown(recipe_of(tiny_lm, tmp_path, rows), tmp_path, capsys)
    assert [len(row["input_ids"]) for row in rows] == [2 * 122, 4 + 128]
    assert "4 rows; 2 truncated to data.max_length=128; 2 with nothing to learn" in said and "not used: score" in said


def test_other_spellings_of_a_chat_give_its_tokens(tiny_lm, tmp_path, capsys):
    expected, _ = shown(recipe_of(tiny_lm, tmp_path, pairs("chat")), tmp_path, capsys)
    whole = zip(pairs("implicit chat"), TEXTS, strict=True)
    as_ultrafeedback = [row | {"prompt": text[0], "messages": row["chosen"]} for row, text in whole]
    assert shown(recipe_of(tiny_lm, tmp_path, as_ultrafeedback), tmp_path, capsys)[0] == expected
    config = recipe_of(tiny_lm, tmp_path, pairs("text"))
    assert shown(config, tmp_path, capsys)[0] != expected
    config["data"]["as_chat"] = True
    assert shown(config, tmp_path, capsys)[0] == expected


QUESTION, GOOD, BAD = turn("user", "Name a tree."), turn("assistant", "Oak."), turn("assistant", "Moss.")


@pytest.mark.parametrize(
    "rows",
    [
        [
            {"prompt": QUESTION, "chosen": GOOD, "rejected": BAD},
            {"conversations": QUESTION, "chosen": GOOD[0], "rejected": BAD[0]},
            {"prompt": QUESTION, "chosen": QUESTION + GOOD, "rejected": QUESTION + BAD},
            {"prompt": json.dumps(QUESTION), "chosen": json.dumps(GOOD), "rejected": repr(BAD)},
        ],
        [
            {"prompt": "Name a tree.", "chosen": " Oak.", "rejected": " Moss."},
            {"prompt": "Name a tree.", "chosen": "Name a tree. Oak.", "rejected": "Name a tree. Moss."},
            {"prompt": "Name a tree.\n", "chosen": "Name a tree. Oak.", "rejected": "Name a tree. Moss."},
        ],
        [
            {"prompt": "说出一种树。", "chosen": "橡树", "rejected": "苔藓"},
            {"prompt": "说出一种树。", "chosen": "说出一种树。橡树", "rejected": "说出一种树。苔藓"},
        ],
    ],
    ids=["chat", "text", "no spaces"],
)
def test_a_pair_is_the_same_however_its_turns_and_its_prompt_are_written(rows, tiny_lm, tmp_path, capsys):
    [plain, *others], _ = shown(recipe_of(tiny_lm, tmp_path, rows), tmp_path, capsys)
    assert others == [plain] * (len(rows) - 1)
    question = rows[0]["prompt"] if isinstance(rows[0]["prompt"], str) else "Name a tree."
    assert models.tokenizer().decode(plain["input_ids"]).count(question) == 2  # once before each answer


def test_rows_that_causal_lm_has_cached_are_not_taken_for_pairs(tiny_lm, tmp_path, capsys):
    config = recipe_of(tiny_lm, tmp_path, [row | {"messages": row["chosen"]} for row in pairs("implicit chat")])
    [chosen, *_], _ = shown(config | {"task": "causal_lm", "model": {"name": str(tiny_lm)}}, tmp_path, capsys)
    [pair, *_], _ = shown(config, tmp_path, capsys)
    assert len(pair["input_ids"]) > 2 * len(chosen["input_ids"])


@pytest.mark.parametrize(
    ("row", "overrides", "message"),
    [
        ({"prompt": "a", "completion": "b"}, {}, "line 1: it should have chosen and rejected"),
        ({"question": "a", "chosen": "b", "rejected": "c"}, {}, r"no prompt, among its columns \(question"),
        ({"prompt": "a", "chosen": "b", "rejected": turn("assistant", "c")}, {}, "should both be text"),
        (pairs("implicit text")[0], {"data.as_chat": True}, "it has no prompt"),
        (pairs("text")[0], {"model.lora_rank": 0}, r"Set model\.lora_rank"),
        (pairs("text")[0], {"model.beta": 0}, r"model\.beta is 0"),
    ],
)
def test_what_cannot_be_honoured_is_refused(row, overrides, message, tiny_lm, tmp_path):
    with pytest.raises(BadInput, match=message):
        load_task(recipe.load(recipe_of(tiny_lm, tmp_path, [row]), overrides)).dataset("train")


def test_an_adapter_is_not_silently_left_out_of_the_reference(tiny_lm, tmp_path):
    lora = LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_lm), lora).save_pretrained(tmp_path / "adapter")
    with pytest.raises(BadInput, match="--merge"):
        trainer.plan(recipe_of(tmp_path / "adapter", tmp_path, pairs("text")))
