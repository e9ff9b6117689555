"""An export is prompted with the tokens that stood before its answers in training."""

import pytest
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.support import models
from tests.tasks.chats import answer, each, user
from tests.tasks.language import export_of
from trainer.tasks.causal_lm.task import CausalLM
from trainer.tasks.causal_lm.text import prompt_ids

ASKED = "Is it so? "
TEMPLATE = each("{{ m.role }}: {{ m.content }}</s>", "{{ 'assistant: ' if add_generation_prompt }}")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its tokenizer joins a space to the next word, as most do."""
    folder, backend = tmp_path_factory.mktemp("base"), ByteLevelBPETokenizer()
    backend.train_from_iterator(["Is it so? yes a yes"] * 9, 280, special_tokens=["</s>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    models.language_model("llama", vocab_size=300).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user(ASKED), answer("yes")]},
        {"instruction": ASKED, "output": "yes"},
        {"prompt": ASKED, "completion": "yes"},
    ],
    ids=lambda row: next(iter(row)),
)
def test_a_prompt_is_what_stood_before_the_answer(base, tmp_path, row, capsys):
    rows = models.write_jsonl(tmp_path / "rows.jsonl", [row, {"text": "one"}, {"text": "two"}])
    task = CausalLM({"name": str(base)}, {"train": str(rows)})
    trained = task.dataset("train")[0]
    export_of(task, tmp_path / "model")
    before = trained["input_ids"][trained["labels"] == -100].tolist()
    assert prompt_ids(tmp_path / "model", AutoTokenizer.from_pretrained(tmp_path / "model"), ASKED) == before
    assert "does not say" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("template", "text", "said"),
    [(models.CHAT_TEMPLATE, "<s><user>q<end>\n<assistant>", "chat"), (None, "<s>q", "plain")],
)
def test_an_export_with_no_record_is_prompted_by_its_tokenizer(tmp_path, template, text, said, capsys):
    tokenizer = models.tokenizer()
    tokenizer.chat_template = template
    assert tokenizer.decode(prompt_ids(tmp_path, tokenizer, "q")) == text
    assert said in capsys.readouterr().err
