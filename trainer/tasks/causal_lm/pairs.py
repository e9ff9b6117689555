"""Encodes preference pairs, in TRL's formats, from any source that causal_lm reads.

A pair is kept as one row: the chosen text and then the rejected one, each with the prompt, and each labelled from the
first token in which they differ. Their common prefix would add the same amount to both log-probabilities.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

import numpy as np

from trainer.tasks.causal_lm.encode import IGNORED, Encoded, Encoder
from trainer.tasks.causal_lm.rows import CHAT_COLUMNS, BadRow, Columns, as_messages, ends_in_answer

COMMON = ("system", "system_prompt", "history", "tools", "chat_template_kwargs")  # columns that apply to both texts
WORD_BYTES = 12  # a longer prompt counts as more than one word, even in a language written without spaces


def unpair(row: dict[str, np.ndarray]) -> list[dict[str, np.ndarray]]:
    """Splits a pair into its chosen and its rejected row. The rejected one starts where the first labels end."""
    labelled = row["labels"] != IGNORED
    start = np.argmax(labelled[:-1] & ~labelled[1:]) + 1
    return [{name: ids[part] for name, ids in row.items()} for part in (slice(start), slice(start, None))]


@dataclass
class Pair(Encoded):
    """An encoded pair. `texts` has both texts' ids, and `ids` the longer one's, which shows if it is truncated."""

    texts: tuple[list[int], ...] = ()


class PairEncoder(Encoder):
    def encode(self, typed: Any) -> Pair:
        row = Columns(typed)
        if not (row.find("chosen") and row.find("rejected")):
            raise BadRow(f"it should have chosen and rejected, and may have prompt. It has {', '.join(row):.200}")
        common = {name: row.take(name) for name in COMMON if name in row}
        chosen, rejected = (Encoder.encode(self, common | each) for each in self._exchanges(row))
        longer = max(chosen, rejected, key=lambda each: len(each.ids))
        dropped, unused = chosen.dropped | rejected.dropped, row.unread() + chosen.unused
        return Pair(longer.ids, longer.labels, chosen.format, chosen.stops, dropped, unused, (chosen.ids, rejected.ids))

    def fit(self, row: Any) -> Iterator[tuple[list[int], list[int]]]:
        """Yields the pair as one row, each text cut to max_length. If the two are then equal, it has no targets."""
        chosen, rejected = (ids[: self.max_length] for ids in row.texts)
        shorter = min(len(chosen), len(rejected))
        if shorter < 2:
            raise BadRow("one of its texts is empty")
        start = max(1, min(len(commonprefix([chosen, rejected])), shorter - 1))
        labels = [IGNORED] * start + chosen[start:] + [IGNORED] * start + rejected[start:]
        yield chosen + rejected, labels if chosen != rejected else [IGNORED] * len(labels)

    def _exchanges(self, row: Columns) -> list[dict[str, Any]]:
        """Returns the chosen and the rejected text, each as an ordinary finetuning row."""
        chosen, rejected = (as_messages(row.take(name)) for name in ("chosen", "rejected"))
        if chosen is None and rejected is None:
            prompt, answers = self._texts(row)
        elif chosen is None or rejected is None:
            raise BadRow("its chosen and rejected should both be text, or both be lists of messages")
        elif len(chosen) > 1 and chosen[:1] == rejected[:1] and not as_messages(row.get("prompt")):
            return [{"messages": chosen}, {"messages": rejected}]  # whole chats, so a text prompt is redundant
        else:
            prompt, answers = _prompt(row), [chosen, rejected]
        if prompt is None:
            raise BadRow(
                f"it has no prompt, among its columns ({', '.join(row):.200}). Name the question's column "
                "prompt, or, without data.as_chat, start both chosen and rejected with it"
            )
        return [{"prompt": prompt, "completion": answer} for answer in answers]

    def _texts(self, row: Columns) -> tuple[Any, list[Any]]:
        """Returns the prompt and the two answers. If both answers start with the prompt, it is removed from them."""
        prompt, answers = _prompt(row), [row.take_text("chosen"), row.take_text("rejected")]
        if prompt is None and not self.as_chat and answers[0][:1] == answers[1][:1]:
            return "", answers
        # A one-word prompt is not removed, since an answer may really start with it, as in "Hi" and "Hi there".
        asked = prompt.strip() if isinstance(prompt, str) else ""
        is_phrase = len(asked.split()) > 1 or len(asked.encode(errors="replace")) > WORD_BYTES
        if not (is_phrase and all(text.lstrip().startswith(asked) for text in answers)):
            return prompt, answers
        repeated = prompt if all(text.startswith(prompt) for text in answers) else asked
        return repeated, [text.partition(repeated)[2] for text in answers]


def _prompt(row: Columns) -> Any:
    """Returns the `prompt` column, or else a chat column that does not end in an answer. None if there is neither."""
    if row.filled("prompt"):
        return row.take("prompt")
    name = row.filled(*CHAT_COLUMNS)
    messages = as_messages(row[name]) if name else None
    return row.take(name) if name and messages and not ends_in_answer(messages) else None
