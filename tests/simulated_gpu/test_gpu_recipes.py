"""Each shipped recipe at a tiny size on one GPU: it trains, is interrupted, resumes, exports and predicts."""

import json
import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import trainer
from recipes.digits import Digits
from tests.simulated_gpu import jobs, plain
from tests.support import models, reference
from tests.support.processes import ROOT

pytestmark = pytest.mark.needs("tasks/causal_lm", "tasks/image_classification")

TOKENIZER = models.tokenizer()
WORDS = "Air scatters short blue waves of sunlight more than long red ones".split()  # noqa: SIM905
TEXTS = [(" ".join(WORDS[: 1 + n * 5 % 7]), " ".join(["", *WORDS[n % 5 : n % 5 + 1 + n % 4]])) for n in range(10)]
PAIRS = [{"prompt": prompt, "chosen": answer, "rejected": " No, " + prompt[::-1][:9]} for prompt, answer in TEXTS]
TRAINED = 7  # rows. The rest are for evaluation.
PROMPT, ANSWER_TOKENS = "Air scatters", 4
# The plans that the large recipes get at their real size, which a tiny model would not need.
PAGED = {"half_weights": True, "paged_share": 0.8}
LONG_ROWS = {"half_weights": True, "checkpointing": True, "offload_activations": True}
# recipe: (architecture, plan)
LANGUAGE = {
    "quickstart": ("gpt_neox", {}),
    "pythia_2p8b": ("gpt_neox", PAGED),
    "qwen_1p5b": ("qwen2", PAGED | {"checkpointing": True}),
    "qwen_7b_qlora": ("qwen2", LONG_ROWS),
    "smollm2_lora": ("llama", {}),
    "dpo": ("llama", {"half_weights": True}),
}
ADAPTERS = ("qwen_7b_qlora", "smollm2_lora", "dpo")
IMAGES = {"cnn_transformer": {}, "cnn_transformer_large_input": {"checkpointing": True, "micro_batch": 2}}
IMAGE_MODEL = {"size": "tiny", "image_size": 20}
IMAGE_DATA = {"train": "synthetic", "synthetic_rows": 10, "eval": 3, "augment": False, "flip": False}
RECIPES = [*LANGUAGE, *IMAGES, "digits"]


def settings_of(recipe):
    """Four steps."""
    return reference.TRAIN | ({"batch_size": 360, "epochs": 1} if recipe == "digits" else {"batch_size": 4})


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for kind in ("gpt_neox", "qwen2", "llama"):
        sizes = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64}
        models.language_model(kind, **sizes).bfloat16().save_pretrained(folder / kind)
        TOKENIZER.save_pretrained(folder / kind)
    for name, rows in {"text": [{"prompt": p, "completion": a} for p, a in TEXTS], "pairs": PAIRS}.items():
        models.write_jsonl(folder / f"{name}-train.jsonl", rows[:TRAINED])
        models.write_jsonl(folder / f"{name}-eval.jsonl", rows[TRAINED:])
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 20, 3), np.uint8)).save(folder / "image.png")
    return folder


def tiny(recipe, inputs, output):
    """The recipe's name, and the overrides that make it tiny."""
    sections = {"train": settings_of(recipe) | {"schedule": "linear", "eval_every": 3}}
    if recipe in LANGUAGE:
        (kind, plan), rows = LANGUAGE[recipe], inputs / ("pairs" if recipe == "dpo" else "text")
        sections["model"] = {"name": inputs / kind}
        sections["data"] = {"train": f"{rows}-train.jsonl", "eval": f"{rows}-eval.jsonl", "max_length": 80}
        sections["plan"] = {"checkpointing": False, "micro_batch": 160 if recipe == "dpo" else 80} | plan
    elif recipe in IMAGES:
        sections |= {"model": IMAGE_MODEL, "data": IMAGE_DATA | {"classes": "null"}, "plan": IMAGES[recipe]}
    overrides = (f"{name}.{key}={value}" for name, keys in sections.items() for key, value in keys.items())
    return [recipe, *overrides, f"output={output}"]


@pytest.fixture(scope="module", params=plain.CARDS)
def runs(request, inputs, tmp_path_factory):
    """The card, the folder of its runs, and their reports by recipe and leg."""
    folder, work = tmp_path_factory.mktemp(request.param), {}
    for recipe in RECIPES:
        run, output = tiny(recipe, inputs, folder / recipe), folder / recipe
        work[recipe, "interrupted"], work[recipe, "resumed"] = jobs.Interrupted(run, stop_at=2), run
        work[recipe, "export"] = jobs.Command(["export", output, f"{output}-export"])
        if recipe != "digits":
            asked = [PROMPT, f"--max-tokens={ANSWER_TOKENS}"] if recipe in LANGUAGE else [inputs / "image.png"]
            work[recipe, "predict"] = jobs.Command(["predict", output, *asked, "--json"])
    return request.param, folder, dict(zip(work, jobs.fit_many(work.values(), request.param), strict=True))


def encoded(prompt, answer):
    first, rest = (
        TOKENIZER.encode(prompt),
        [*TOKENIZER.encode(answer, add_special_tokens=False), TOKENIZER.eos_token_id],
    )
    return {"input_ids": first + rest, "labels": [-100] * len(first) + rest}


def text_loss(model, row):
    return reference.language_loss(model, encoded(*row))


def dpo_loss(model, pair):
    def preference():
        chosen, rejected = (text_loss(model, (pair["prompt"], pair[side]))[0] for side in ("chosen", "rejected"))
        return rejected - chosen

    with torch.no_grad(), model.disable_adapter():
        of_the_base = preference()
    return -F.logsigmoid(0.1 * (preference() - of_the_base)), 1


def base_model(recipe, inputs):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    if recipe == "qwen_7b_qlora":
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
        options |= {"quantization_config": nf4, "device_map": "cpu"}
    return AutoModelForCausalLM.from_pretrained(inputs / LANGUAGE[recipe][0], **options)


def task_of(recipe):
    return Digits() if recipe == "digits" else trainer.ImageClassification(IMAGE_MODEL, IMAGE_DATA)


def new_model(recipe, inputs):
    """As the run's seed starts it."""
    model = base_model(recipe, inputs) if recipe in LANGUAGE else None
    torch.manual_seed(0)
    if recipe in ADAPTERS:
        return get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    return model or task_of(recipe).build_model()


@cache
def expected(recipe, inputs):
    if recipe in LANGUAGE:
        rows, loss = (PAIRS, dpo_loss) if recipe == "dpo" else (TEXTS, text_loss)
        return plain.train(new_model(recipe, inputs), rows[:TRAINED], rows[TRAINED:], loss, settings_of(recipe))
    task = task_of(recipe)
    splits = [[rows[at] for at in range(len(rows))] for rows in map(task.dataset, ("train", "eval"))]

    def image_loss(model, row):
        return task.loss(model, task.collate([row]))["loss"], 1

    return plain.train(new_model(recipe, inputs), *splits, image_loss, settings_of(recipe))


def exported_weights(recipe, folder):
    if recipe not in LANGUAGE:
        return load_file(folder / "model.safetensors")
    loader = AutoPeftModelForCausalLM if recipe in ADAPTERS else AutoModelForCausalLM
    return loader.from_pretrained(folder, dtype=torch.float32).state_dict()


def greedy_answers(model, prompt, answer=()):
    """Every answer that 16 bits could make the greedy one."""
    if len(answer) == ANSWER_TOKENS or TOKENIZER.eos_token_id in answer:
        return {TOKENIZER.decode([token for token in answer if token != TOKENIZER.eos_token_id])}
    logits = model(torch.tensor([[*prompt, *answer]])).logits[0, -1]
    near_the_top = (logits > logits.max() - 0.2).nonzero()[:, 0].tolist()
    return set().union(*(greedy_answers(model, prompt, (*answer, token)) for token in near_the_top))


def test_every_shipped_recipe_is_here():
    assert sorted(RECIPES) == sorted(path.stem for path in (ROOT / "recipes").glob("*.yaml"))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_run_that_is_interrupted_and_resumed_follows_a_plain_loop(recipe, runs, inputs):
    card, folder, reports = runs
    first, second = reports[recipe, "interrupted"], reports[recipe, "resumed"]
    table = 1024 if recipe == "qwen_7b_qlora" else 0  # bytes that bitsandbytes keeps on the GPU from its first use
    replace(first, bytes_left=max(0, first.bytes_left - table)).assert_clean()
    second.assert_clean()
    plan = plain.plan_of(folder / recipe)
    assert (plan["precision"], plan["card"]) == plain.CARDS[card] and first.launches
    assert (first.steps, second.steps) == ([1, 2], [3, 4])
    plain.assert_follows(expected(recipe, inputs), folder / recipe, exported_weights(recipe, folder / recipe / "model"))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_waits_for_the_gpu_at_most_three_times(recipe, runs):
    waits = runs[2][recipe, "interrupted"].waits  # of step 2, which neither evaluates nor saves
    assert 0 < sum(waits.values()) <= 3, waits


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_command_export_gives_the_runs_model(recipe, runs):
    _, folder, reports = runs
    assert not reports[recipe, "export"].error, reports[recipe, "export"].error
    again, own = (exported_weights(recipe, folder / name) for name in (f"{recipe}-export", f"{recipe}/model"))
    torch.testing.assert_close(again, own, rtol=0, atol=0)


@pytest.mark.parametrize("recipe", [*LANGUAGE, *IMAGES])
@torch.no_grad()
def test_predict_answers_as_the_exported_weights_do_on_the_cpu(recipe, runs, inputs):
    _, folder, reports = runs
    report = reports[recipe, "predict"]
    assert not report.error and report.launches, report.error
    (answer,) = json.loads(report.stdout)["answers"]
    model, weights = new_model(recipe, inputs).eval(), exported_weights(recipe, folder / recipe / "model")
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.copy_(weights[name])
    if recipe in LANGUAGE:
        assert answer in greedy_answers(model, TOKENIZER.encode(PROMPT))
    else:
        pixels = torch.from_numpy(np.array(Image.open(inputs / "image.png"))) / 255
        pixels = (pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])  # ImageNet's
        probability, label = model(pixels.permute(2, 0, 1)[None])[0].softmax(0).max(0)
        name, percent = re.fullmatch(r".*: (.*) \((.*)%\)", answer).groups()
        assert name == task_of(recipe).dataset("train").classes[label]
        assert float(percent) == pytest.approx(100 * float(probability), abs=0.2)


@pytest.mark.parametrize("recipe", LANGUAGE)
def test_attention_never_falls_to_the_quadratic_kernel(recipe, runs):
    card, _, reports = runs
    kernels = reports[recipe, "resumed"].attention
    assert "math" not in kernels and {"v100": "efficient", "4090d": "varlen flash"}[card] in kernels, kernels
