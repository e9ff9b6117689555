"""Everything that decides a run's result, and how it differs from what a run folder has recorded."""

import hashlib
import inspect
import json
from collections.abc import Collection, Iterable, Mapping, Sized
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from trainer.config import Config
from trainer.core import content, secrets, terminal
from trainer.core.config import Train
from trainer.core.content import MAX_DEPTH, digest, is_array
from trainer.core.errors import BadInput, first_line
from trainer.core.streams import peek
from trainer.core.task import Task
from trainer.core.torch_utils import seed_everything
from trainer.core.utils import import_place, leaves
from trainer.runs.task_code import TaskCode
from trainer.tasks import model_folder
from trainer.tasks.keys import Data, Pretrained
from trainer.tasks.loading import Splits
from trainer.tasks.sources import raise_if_connection_failed
from trainer.utils import files
from trainer.utils.schema import Section, flatten

EXPORT_KEYS = {"export", "monitor", "monitor_mode"}  # of the `train` keys, those that choose the step to export
MAY_CHANGE = {"epochs", "max_steps", "eval_every", "patience", "save_every", "keep", *EXPORT_KEYS}  # on a resume
MAY_BRANCH = {"train.lr", "train.min_lr", "train.schedule", "train.warmup_steps", "train.clip"}  # with `resume_from`
SPLITS = {"data.train": "train", "data.eval": "eval"}

Record = dict[str, Any]  # a run folder's run.json

FEW = 16  # a container with more items holds data, and one with fewer may hold settings

NOT_THE_MODEL = {"_name_or_path", "transformers_version"}
PIECES, PIECE_BYTES = 16, 2**14  # of each tensor, for "weights": the only digest that older records have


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

        if record.get("model") and self._model and (change := difference(record["model"], self._model)):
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
        for key, value in flatten({"model": self.config.model, "data": self.config.data}).items():
            values = [] if key in counted or secrets.is_secret(key, value) else list(leaves(value))
            if any(files.files_named(leaf) or (key not in SPLITS and files.is_folder(leaf)) for leaf in values):
                found[key] = values
        return found

    def _read_contents(self) -> dict[str, str]:
        """Digests of those files, and of what the datasets hold in memory. A folder of data counts by its name."""
        contents = {}
        for name, values in self.files.items():
            with suppress(OSError):  # if the task needs the file, it will say so
                parts = [list(map(files.digest_of, files.files_named(leaf))) or secrets.mask(leaf) for leaf in values]
                contents[name] = content.digest(parts)
        for key, split in SPLITS.items() if self._has_default_fingerprint else ():
            rows = getattr(self.splits, split)
            contents |= held_by(rows, key)
            if isinstance(rows, Sized):
                contents[f"{key}'s length"] = str(len(rows))
        return contents

    @cached_property
    def _model(self) -> dict[str, Any] | None:
        if isinstance(settings := self._sections.get("model"), Pretrained):
            name, revision, adapter = (getattr(settings, key, None) for key in ("name", "revision", "adapter"))
            return describe_model(name, settings.init == "pretrained", revision, adapter) if name else None
        name = self.config.model.get("name")  # a user's own task may mean anything by it
        is_model = isinstance(name, str) and Path(name, "config.json").is_file()
        return describe_model(str(name), weights=True) if is_model else None

    @cached_property
    def _released_fingerprints(self) -> dict[str, str]:
        """As the releases whose run.json has no "source" took them, from 1,000 rows."""
        seed_everything(self.splits.seed)
        found = {}
        for key, split in SPLITS.items():
            rows = peek(getattr(self.splits, split)) if self.splits.fingerprints[key] else []
            digest = hashlib.sha256(str(len(rows)).encode())
            for index in np.unique(np.linspace(0, len(rows) - 1, 1000 if len(rows) else 0, dtype=int)):
                for leaf in leaves(rows[int(index)]):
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
    keys = flatten({name: section for name, section in sections.items() if section})
    return json.loads(json.dumps(keys, default=repr))


def _comparable(keys: dict[str, Any]) -> dict[str, Any]:
    """With secrets masked, and without the folder of the optimizer's file or of the run that was branched from."""
    keys = secrets.mask(keys)
    if optimizer := keys.get("train.optimizer"):
        keys["train.optimizer"] = Path(optimizer).name
    if origin := keys.get("resume_from"):
        keys["resume_from"] = str(Path(*Path(origin).parts[-3 if Path(origin).parent.name == "checkpoints" else -1 :]))
    return keys


def held_by(dataset: Any, name: str, depth: int = 0) -> dict[str, str]:
    """Digests of the arrays, tables and long lists that a dataset object keeps in memory, by attribute."""
    if type(dataset).__module__ == "datasets.arrow_dataset":
        batches = () if dataset.cache_files else dataset.with_format("arrow").iter(1000)
        return {name: digest([digest(batch.to_pydict()) for batch in batches])}
    if is_array(dataset) or (isinstance(dataset, Mapping | list | tuple) and len(dataset) > FEW):
        return {name: digest(dataset)} if depth else {}
    parts: Iterable[tuple[Any, Any]] = ()
    if isinstance(dataset, Dataset) or not depth:
        parts = getattr(dataset, "__dict__", {}).items()
    elif isinstance(dataset, Mapping | list | tuple) and depth < MAX_DEPTH:
        parts = dataset.items() if isinstance(dataset, Mapping) else enumerate(dataset)
    return {inner: each for key, part in parts for inner, each in held_by(part, f"{name}.{key}", depth + 1).items()}


def describe_model(name: str, weights: bool, revision: str | None = None, adapter: str | None = None) -> dict[str, Any]:
    """The keys of the model's config, and digests of its weights that do not depend on how they are sharded."""
    from transformers.utils import cached_file

    try:
        config = json.loads(Path(str(cached_file(name, "config.json", revision=revision))).read_text())
        tensors = model_folder.stored_tensors(name, revision) if weights else {}
        for path in Path(adapter).glob("adapter_model.*") if adapter else ():
            tensors |= model_folder.mapped(path)
        digests = [(key, *_digests(tensors.pop(key))) for key in sorted(tensors)]  # a file is unmapped once it is read
    except BadInput:
        raise
    except Exception as error:  # the hub's client, safetensors and pickle each raise their own
        raise_if_connection_failed("model.name", name, error)
        raise BadInput(f"model.name: {name} cannot be read: {first_line(error)}") from None
    kept = {key: value for key, value in config.items() if key not in NOT_THE_MODEL}
    sampled = hashlib.sha256(repr([(name, pieces) for name, pieces, _ in digests]).encode()).hexdigest()
    return kept | {"weights": sampled, "whole_weights": content.digest(digests)}


def difference(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    """Between two results of `describe`."""
    before = {"whole_weights": now["whole_weights"]} | before
    for key in sorted(before.keys() | now.keys()):
        if before.get(key) != now.get(key):
            change = f"another config ({key} was {before.get(key)!s:.80} and is now {now.get(key)!s:.80})"
            return "other weights than before" if key in ("weights", "whole_weights") else change
    return None


def _digests(tensor: Tensor) -> tuple[str, str]:
    """Of its pieces, and of all of it."""
    digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    data = tensor.detach().flatten().view(torch.uint8).numpy()
    for start in np.linspace(0, max(len(data) - PIECE_BYTES, 0), PIECES, dtype=int):
        digest.update(data[start : start + PIECE_BYTES].data)
    return digest.hexdigest(), content.digest(tensor)
