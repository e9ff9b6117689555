"""Everything that decides a run's result, and how it differs from what a run folder has recorded."""

import hashlib
import inspect
import json
import sys
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from torch import nn

from trainer.config import Config, Train
from trainer.errors import BadInput
from trainer.storage import model_files, task_code
from trainer.tasks.keys import Data, Pretrained
from trainer.tasks.splits import Splits
from trainer.utils import nested, secrets, terminal
from trainer.utils.schema import Section

MAY_CHANGE = {"epochs", "max_steps", "eval_every", "patience", "save_every", "keep"}  # of the `train` keys
SPLITS = {"data.train": "train", "data.eval": "eval"}
PYTHON = sys.implementation.cache_tag  # bytecode can be compared within one version alone


class Identity:
    """Models and data count by their content, wherever they lie. A `record` is a run folder's run.json."""

    def __init__(self, config: Config, splits: Splits) -> None:
        self.config, self.splits, self.task = config, splits, splits.task
        self.code = task_code.digests(self.task)  # before the run has touched the task
        self.layers = ""
        self._edited: list[str] = []
        # A built-in task has the keys with their defaults, even if it was handed to `fit` and the recipe has none.
        held = {"model": getattr(self.task, "settings", None), "data": getattr(self.task, "data", None)}
        self._sections: dict[str, Section] = {k: v for k, v in held.items() if isinstance(v, Pretrained | Data)}

    def facts(self) -> dict[str, Any]:
        """What a record holds of it."""
        return {
            "identity": self._keys(handed=True),
            "model": self._model,
            "layers": self.layers,
            "code": self.code,
            "python": PYTHON,
        }

    def changed_by_run(self) -> set[str]:
        """The parts of the task that are its state, such as a counter or a cache, and not its code."""
        return {name for name, _ in self.code.items() ^ task_code.digests(self.task).items()}

    def require_same(self, record: dict[str, Any], finished: bool) -> None:
        """`finished` is whether the recipe would get the stored result, with no further step."""
        self._compare_keys(record)
        if record.get("model") and self._model:
            self._compare_models(record["model"], self._model)
        self._compare_rows(record)
        self._compare_code(record, finished)

    def require_same_layers(self, record: dict[str, Any], model: nn.Module) -> None:
        """A checkpoint would load into a model that has other layers between the same weights."""
        layers = [(name, type(module).__name__) for name, module in model.named_modules()]
        self.layers = hashlib.sha256(repr(layers).encode()).hexdigest()
        if self._edited and self.layers != record["layers"]:
            self._refuse(f"model: it has other layers than before ({', '.join(self._edited)} changed)")

    def _keys(self, handed: bool) -> dict[str, Any]:
        config = self.config
        sections = {"model": config.model, "data": config.data, "train": config.train.model_dump(exclude=MAY_CHANGE)}
        if handed:
            sections |= {name: sections[name] | section.model_dump() for name, section in self._sections.items()}
        return _stored_form(sections) | {"task": type(self.task).__name__} | self.splits.fingerprints

    def _defaults(self) -> dict[str, Any]:
        """A key that a run lacks had its default: ours, or that of the task's constructor."""
        parameters = inspect.signature(type(self.task)).parameters
        own = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        sections = {name: own[name] if isinstance(own.get(name), dict) else own for name in ("model", "data")}
        for name, section in (*self._sections.items(), ("train", Train())):
            fields = type(section).model_fields
            sections[name] = {
                key: field.get_default(call_default_factory=True)
                for key, field in fields.items()
                if not field.is_required()
            }
        return _stored_form(sections)

    @cached_property
    def _model(self) -> dict[str, Any] | None:
        if isinstance(settings := self._sections.get("model"), Pretrained):
            name, revision, adapter = (getattr(settings, key, None) for key in ("name", "revision", "adapter"))
            return model_files.describe(name, settings.init == "pretrained", revision, adapter) if name else None
        name = self.config.model.get("name")  # a user's own task may mean anything by it
        is_model = isinstance(name, str) and Path(name, "config.json").is_file()
        return model_files.describe(str(name), weights=True) if is_model else None

    def _compare_keys(self, record: dict[str, Any]) -> None:
        defaults = self._defaults()
        before, now = defaults | record["identity"], defaults | self._keys(handed=not _is_early(record))
        by_content = {*SPLITS, "model.tokenizer"}  # the rows show what a tokenizer does
        if record.get("model") and self._model:
            by_content |= {"model.name", "model.adapter"}
        free = {f"train.{key}" for key in MAY_CHANGE}  # a record may be older than a key's place there
        for key in sorted((before.keys() | now.keys()) - by_content - free):
            if before.get(key) != now.get(key):
                self._refuse(f"{key} was {before.get(key)} and is now {now.get(key)}")

    def _compare_models(self, before: dict[str, Any], now: dict[str, Any]) -> None:
        for key in sorted(before.keys() | now.keys()):
            if before.get(key) != now.get(key):
                change = f"another config ({key} was {before.get(key)!s:.80} and is now {now.get(key)!s:.80})"
                self._refuse(f"model.name holds {'other weights than before' if key == 'weights' else change}")

    def _compare_rows(self, record: dict[str, Any]) -> None:
        before, now = record["identity"], self._keys(handed=not _is_early(record))
        same_tokenizer = before.get("model.tokenizer") == now.get("model.tokenizer")
        for key, split in SPLITS.items():
            if before.get(key) == now[key]:
                continue
            if not same_tokenizer:
                self._refuse(f"model.tokenizer is another, and {key} holds other rows than before")
            if not (_is_early(record) and before.get(key) and getattr(getattr(self.splits, split), "corrected", False)):
                self._refuse(f"{key} holds other rows than before")
            terminal.warn(
                f"{key}: the run in {self.config.output} was started by an earlier release, whose labels for these "
                "rows have been corrected since. Its steps so far stay, and any further ones take the corrected "
                "labels. To train on those throughout, add overwrite=true."
            )

    def _compare_code(self, record: dict[str, Any], finished: bool) -> None:
        if _is_early(record):
            if finished and not type(self.task).__module__.startswith("trainer."):
                terminal.warn("The run was made by an earlier release, so an edit to the task's code cannot be seen.")
            return
        shared = (record["code"].keys() & self.code.keys()) - set(record.get("state", ()))
        edited = sorted(name for name in shared if record["code"][name] != self.code[name])
        if edited and record["python"] != PYTHON:
            terminal.warn("The run was started under another Python, so an edit to the task's code cannot be seen.")
        elif edited and finished:
            self._refuse(f"task: its code has changed ({', '.join(edited):.300})")
        elif edited:
            self._edited = edited
            terminal.warn(f"The task's code has changed ({', '.join(edited):.300}). The run goes on with the new code.")

    def _refuse(self, change: str) -> NoReturn:
        raise BadInput(
            f"{change}, so the run in {self.config.output} cannot go on. Restore it; or, for a new run, set another "
            "output or add overwrite=true."
        )


def _is_early(record: dict[str, Any]) -> bool:
    """Whether it is from a release that recorded the recipe's keys and the rows alone."""
    return "code" not in record


def _stored_form(sections: dict[str, Any]) -> dict[str, Any]:
    keys = nested.flatten({name: section for name, section in sections.items() if section})
    return json.loads(json.dumps(secrets.mask(keys), default=repr))
