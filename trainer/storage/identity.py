"""Everything that decides a run's result, and how it differs from what a run folder has recorded."""

import hashlib
import inspect
import json
from collections.abc import Collection, Sized
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.config import Config, Train
from trainer.storage import model_files
from trainer.storage.task_code import TaskCode
from trainer.tasks.base import Task
from trainer.tasks.keys import Data, Pretrained
from trainer.tasks.splits import Splits
from trainer.tasks.stream import peek
from trainer.utils import content, nested, secrets, terminal
from trainer.utils.importing import import_place
from trainer.utils.schema import Section
from trainer.utils.seeds import seed_everything

EXPORT_KEYS = {"export", "monitor", "monitor_mode"}  # of the `train` keys, those that choose the step to export
MAY_CHANGE = {"epochs", "max_steps", "eval_every", "patience", "save_every", "keep", *EXPORT_KEYS}  # on a resume
MAY_BRANCH = {"train.lr", "train.min_lr", "train.schedule", "train.warmup_steps", "train.clip"}  # with `resume_from`
SPLITS = {"data.train": "train", "data.eval": "eval"}

Record = dict[str, Any]  # a run folder's run.json


class Identity:
    """Models, data and files count by their content, wherever they lie. Secrets do not count."""

    def __init__(self, config: Config, splits: Splits) -> None:
        self.config, self.splits, self.task = config, splits, splits.task
        # A built-in task has the keys with their defaults, even if it was handed to `fit` and the recipe has none.
        held = {"model": getattr(self.task, "settings", None), "data": getattr(self.task, "data", None)}
        self._sections: dict[str, Section] = {k: v for k, v in held.items() if isinstance(v, Pretrained | Data)}
        self._has_default_fingerprint = getattr(self.task.data_fingerprint, "__func__", None) is Task.data_fingerprint
        file, _, name = config.train.optimizer.rpartition(":")
        self._optimizer = getattr(import_place(file, "train.optimizer"), name, None) if file.endswith(".py") else None
        # These are taken before the run has touched the task or its data.
        self.code = TaskCode(self.task, self._optimizer)
        self.files = self._find_files()
        self._contents = self._read_contents()
        self.built: dict[str, str] = {}  # digests of the model, once it is built

    def facts(self) -> Record:
        """What a record holds of it."""
        return {
            "identity": self._keys(),
            "model": self._model,
            **self.built,
            "contents": self._contents | self.task.file_digests(),
            "source": self.code.source,
            "values": self.code.values,
        }

    def changed_by_run(self) -> set[str]:
        """The values and files that are the task's state, such as a counter or a log. They are not compared."""
        code = TaskCode(self.task, self._optimizer)
        contents = set(_differing(self._contents, self._read_contents()))
        return {name for name, _ in self.code.values.items() ^ code.values.items()} | contents

    def note_model(self, model: nn.Module) -> None:
        layers = [(name, type(module).__name__) for name, module in model.named_modules()]
        self.built["layers"] = hashlib.sha256(repr(layers).encode()).hexdigest()
        if not (self.task.saves_frozen or self._sections):  # no checkpoint holds them, and no key names their files
            self.built["frozen"] = content.digest([p.data for p in model.parameters() if not p.requires_grad])

    def difference(self, record: Record, free: Collection[str] = (), other_data: bool = False) -> str | None:
        """The first change that keeps this run from going on from `record`. The keys in `free` may differ."""
        stored = record.get("contents", {})  # a key that names a file counts by the file, and not by its path
        contents = {name: digest for name, digest in self.facts()["contents"].items() if name in stored}
        by_content = {*SPLITS, "model.tokenizer", *contents}  # the rows show what a tokenizer does
        if record.get("model") and self._model:
            by_content |= {"model.name", "model.adapter"}

        before, now = self._defaults() | _comparable(record["identity"]), self._defaults() | self._keys()
        if "model" not in record:  # the first release recorded no keys of a built-in task that was handed to `fit`
            now = self._defaults() | self._keys(handed=False)
        ignored = {*by_content, *free, *(f"train.{key}" for key in MAY_CHANGE)}
        for key in sorted((before.keys() | now.keys()) - ignored):
            if before.get(key) != now.get(key) and secrets.MASK not in (before.get(key), now.get(key)):
                is_schedule = key in MAY_BRANCH
                offer = f" (a new run with resume_from={self.config.output} can change it)" if is_schedule else ""
                return f"{key} was {before.get(key)} and is now {now.get(key)}{offer}"

        if record.get("model") and self._model and (change := model_files.difference(record["model"], self._model)):
            return f"model.name holds {change}"
        if other_data:
            return None
        for key in SPLITS:
            if not self.has_same_rows(record, key):
                tokenizer = before.get("model.tokenizer") != now.get("model.tokenizer")
                return f"{'model.tokenizer is another, and ' if tokenizer else ''}{key} holds other rows than before"
        for name in _differing(stored, contents):
            if name not in record.get("state", ()):
                return f"{name} is not what it was"
        return None

    def edits(self, record: Record, part: str) -> list[str]:
        """The names in the task's "source", or among its "values", that differ from the record's."""
        differing = _differing(record.get(part, {}), getattr(self.code, part))
        return [name for name in differing if part == "source" or name not in record.get("state", ())]

    def has_same_rows(self, record: Record, key: str) -> bool:
        stored = record["identity"].get(key)
        if stored == self.splits.fingerprints[key]:
            return True
        if not (stored and self.splits.fingerprints[key]):
            return False
        if self._has_default_fingerprint and self._varies(key):
            terminal.warn(f"{key}: its rows vary from one read to the next, so only their number is compared.")
            return True
        if "source" in record:
            return False
        if self._has_default_fingerprint:
            return stored == self._released_fingerprints[key]
        terminal.warn(
            f"{key} cannot be compared with the run's: an earlier release started it, which read or digested these "
            "rows in another way. If the data itself has changed, set another output."
        )
        return True

    def _varies(self, key: str) -> bool:
        """A dataset may augment its rows with a random generator of its own."""
        return any(self.splits.read_fingerprints()[key] != self.splits.fingerprints[key] for _ in range(3))

    def _keys(self, handed: bool = True) -> dict[str, Any]:
        config = self.config
        sections = {"model": config.model, "data": config.data, "train": config.train.model_dump()}
        if handed:
            sections |= {name: sections[name] | section.model_dump() for name, section in self._sections.items()}
        keys = _flat(sections) | {"task": type(self.task).__name__, "resume_from": config.resume_from}
        return _comparable(keys) | self.splits.fingerprints

    def _defaults(self) -> dict[str, Any]:
        """A key that a run lacks had its default: ours, or that of the task's constructor."""
        parameters = inspect.signature(type(self.task)).parameters
        own = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        sections = {name: own[name] if isinstance(own.get(name), dict) else own for name in ("model", "data")}
        for name, section in (*self._sections.items(), ("train", Train())):
            sections[name] = type(section).model_construct().model_dump()
        return _comparable(_flat(sections))

    def _find_files(self) -> dict[str, list[Any]]:
        """The task's values that name files, and the recipe's that name files or folders."""
        found: dict[str, list[Any]] = dict(self.code.files)
        # A built-in task's model counts by its tensors, and its data by its rows.
        counted = {"model.name", "model.adapter", "model.tokenizer", *SPLITS} if self._sections else ()
        for key, value in nested.flatten({"model": self.config.model, "data": self.config.data}).items():
            leaves = [] if key in counted or secrets.is_secret(key, value) else list(nested.leaves(value))
            if any(content.files_named(leaf) or (key not in SPLITS and content.is_folder(leaf)) for leaf in leaves):
                found[key] = leaves
        return found

    def _read_contents(self) -> dict[str, str]:
        """Digests of those files, and of what the datasets hold in memory. A folder of data counts by its name."""
        contents = {}
        for name, leaves in self.files.items():
            with suppress(OSError):  # if the task needs the file, it will say so
                parts = [list(map(content.of_file, content.files_named(leaf))) or secrets.mask(leaf) for leaf in leaves]
                contents[name] = content.digest(parts)
        for key, split in SPLITS.items() if self._has_default_fingerprint else ():
            rows = getattr(self.splits, split)
            contents |= content.held_by(rows, key)
            if isinstance(rows, Sized):
                contents[f"{key}'s length"] = str(len(rows))
        return contents

    @cached_property
    def _model(self) -> dict[str, Any] | None:
        if isinstance(settings := self._sections.get("model"), Pretrained):
            name, revision, adapter = (getattr(settings, key, None) for key in ("name", "revision", "adapter"))
            return model_files.describe(name, settings.init == "pretrained", revision, adapter) if name else None
        name = self.config.model.get("name")  # a user's own task may mean anything by it
        is_model = isinstance(name, str) and Path(name, "config.json").is_file()
        return model_files.describe(str(name), weights=True) if is_model else None

    @cached_property
    def _released_fingerprints(self) -> dict[str, str]:
        """As the releases whose run.json has no "source" took them, from 1,000 rows."""
        seed_everything(self.splits.seed)
        found = {}
        for key, split in SPLITS.items():
            rows = peek(getattr(self.splits, split)) if self.splits.fingerprints[key] else []
            digest = hashlib.sha256(str(len(rows)).encode())
            for index in np.unique(np.linspace(0, len(rows) - 1, 1000 if len(rows) else 0, dtype=int)):
                for leaf in nested.leaves(rows[int(index)]):
                    if isinstance(leaf, Tensor):
                        digest.update(leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
                    elif isinstance(leaf, str | bytes | int | float) or hasattr(leaf, "__array_interface__"):
                        digest.update(np.asarray(leaf).tobytes())
            found[key] = digest.hexdigest()
        return found


def _differing(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The names that both have, with other values."""
    return sorted(name for name in before.keys() & now.keys() if before[name] != now[name])


def _flat(sections: dict[str, Any]) -> dict[str, Any]:
    keys = nested.flatten({name: section for name, section in sections.items() if section})
    return json.loads(json.dumps(keys, default=repr))


def _comparable(keys: dict[str, Any]) -> dict[str, Any]:
    """With secrets masked, and without the folder of the optimizer's file or of the run that was branched from."""
    keys = secrets.mask(keys)
    if optimizer := keys.get("train.optimizer"):
        keys["train.optimizer"] = Path(optimizer).name
    if origin := keys.get("resume_from"):
        keys["resume_from"] = str(Path(*Path(origin).parts[-3 if Path(origin).parent.name == "checkpoints" else -1 :]))
    return keys
