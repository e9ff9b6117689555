"""The `model` and `data` keys of causal_lm. This file imports no torch, so that a bad key is reported at once."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from trainer.core.config import Amount, Count, Positive, Word, one_of
from trainer.tasks.keys import Data, ModelName, Pretrained, Source

ALL_LINEAR = "all-linear"

WHOLE_ROWS = ("text", "input_ids", "messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction")
ANSWERS = ("completion", "response", "output")
EXTRAS = ("chosen", "rejected", "context", "input", "system", "history", "tools", "chat_template_kwargs")
MASKS = ("labels", "attention_mask", "completion_mask", "assistant_masks")
Column = Annotated[Word[str], one_of((*PROMPTS, *ANSWERS, *WHOLE_ROWS, *EXTRAS, *MASKS))]


def _listed(names: Any) -> Any:
    """Splits a string at its commas, since on the command line a list may be written as q_proj,v_proj."""
    return [name.strip() for name in names.split(",")] if isinstance(names, str) else names


Names = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed)]
Targets = Annotated[
    Annotated[Names, Field(min_length=1)] | Literal["all-linear"],
    AfterValidator(lambda names: ALL_LINEAR if names == [ALL_LINEAR] else names),
]


class LanguageModel(Pretrained):
    name: ModelName
    tokenizer: ModelName | None = None
    chat_template: str | None = None  # a .jinja file, or a hub id or folder whose template to use
    revision: str | None = None
    config: dict[str, Any] = Field(default_factory=dict)  # overrides values in the model's config.json
    quantize: Word[Literal["nf4"]] | None = None
    adapter: ModelName | None = None  # a saved LoRA adapter to train further
    lora_rank: Count = 0
    lora_alpha: Positive | None = None  # default: twice lora_rank
    lora_dropout: Annotated[Amount, Field(lt=1)] = 0.0
    lora_targets: Targets = "all-linear"
    lora_train: Names = Field(default_factory=list)  # modules that are fully finetuned along with the adapter


class TextSource(Source):
    columns: dict[Column, str] = Field(default_factory=dict)


class LanguageData(Data):
    source_class = TextSource

    max_length: Annotated[Count, Field(ge=2)] = 1024
    long_text: Word[Literal["cut", "split"]] = "cut"  # split: a `text` longer than max_length becomes several rows
    as_chat: bool = False  # if true, instruction and prompt rows are rendered with the chat template
    streaming: bool = False  # if true, rows are read and tokenized during training, and nothing is cached

    @model_validator(mode="after")
    def _agree(self) -> "LanguageData":
        if self.streaming and 0 < self.held_out < 1:
            raise ValueError(
                "data.eval is a fraction, but a stream has no length. Set it to a count of rows, or a source"
            )
        return self
