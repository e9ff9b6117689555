"""The `data` keys of causal_lm. Free of torch, so that a mistake is reported at once."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from trainer.tasks.keys import Data, Source
from trainer.utils.schema import Count, Word, one_of

WHOLE_ROWS = ("text", "input_ids", "messages", "conversations", "conversation")
QUESTIONS = ("prompt", "instruction")
ANSWERS = ("completion", "response", "output")
EXTRAS = ("chosen", "rejected", "context", "input", "system", "history", "tools", "chat_template_kwargs")
MASKS = ("labels", "attention_mask", "completion_mask", "assistant_masks")
Column = Annotated[Word[str], one_of((*QUESTIONS, *ANSWERS, *WHOLE_ROWS, *EXTRAS, *MASKS))]


class TextSource(Source):
    columns: dict[Column, str] = Field(default_factory=dict)


class LanguageData(Data):
    source_class = TextSource

    max_length: Annotated[Count, Field(ge=2)] = 1024
    long_text: Word[Literal["cut", "split"]] = "cut"  # split: a `text` row past max_length goes on in further rows
    as_chat: bool = False  # instruction and prompt rows go through the chat template
    streaming: bool = False  # read as it goes, and cache nothing

    @model_validator(mode="after")
    def _agree(self) -> "LanguageData":
        if self.streaming and 0 < self.held_out < 1:
            raise ValueError(
                "data.eval is a fraction, but a stream has no length. Set it to a count of rows, or a source"
            )
        return self
