"""Everything that decides a run's result, and how it differs from what a run folder has recorded."""

import hashlib
import inspect
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from trainer.config import Config
from trainer.core import secrets, terminal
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

EXPORT_KEYS = {"export", "monitor", "monitor_mode"}  # the `train` keys that choose the step to export
MAY_CHANGE = {"epochs", "max_steps", "eval_every", "patience", "save_every", "keep", *EXPORT_KEYS}  # on a resume
MAY_BRANCH = {"train.lr", "train.min_lr", "train.schedule", "train.warmup_steps", "train.clip"}  # with `resume_from`
SPLITS = {"data.train": "train", "data.eval": "eval"}
FEW = 16  # in a dataset, a longer list or dict is treated as data, and a shorter one is searched for arrays

Record = dict[str, Any]  # a run folder's run.json


class Identity:
    """Models, data and files are compared by content, not by path. Secrets are ignored."""

    def __init__(self, config: Config, splits: Splits) -> None:
        self.config, self.splits, self.task = config, splits, splits.task
        # A built-in task holds its own `model` and `data` keys. If it was handed to `fit`, the recipe has none.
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
        """The identity, as run.json stores it."""
        return {
            "identity": self._keys(),
            "model": self._model,
            **self.built,
            "contents": self.contents,
            "source": self.code.source,
            "values": self.code.values,
        }

    @cached_property
    def contents(self) -> dict[str, str]:
        """Digests of the files and of the data in memory, by the key or the attribute that names each."""
        return self._contents | self.task.file_digests()

    def changed_by_run(self) -> set[str]:
        """The values and files that have changed since the start, such as a counter or a log: the task's state."""
        code = TaskCode(self.task, self._optimizer)
        contents = set(_differing(self._contents, self._read_contents()))
        return {name for name, _ in self.code.values.items() ^ code.values.items()} | contents

    def note_model(self, model: nn.Module) -> None:
        layers = [(name, type(module).__name__) for name, module in model.named_modules()]
        self.built["layers"] = hashlib.sha256(repr(layers).encode()).hexdigest()
        if not (self.task.saves_frozen or self._sections):  # otherwise a checkpoint or `model.name` covers them
            self.built["frozen"] = digest([p.data for p in model.parameters() if not p.requires_grad])

    def other_settings(self, record: Record, free: Collection[str] = ()) -> str | None:
        """How the recipe or the base model differs from the record, or None. The keys in `free` are ignored."""
        # A key that names a file may change if the file is the same, or if a bad row in it had to be mended.
        moved = self.contents.keys() & record.get("contents", {}).keys()
        if record.get("error") != "input":
            moved -= set(self.edits(record, "contents"))
        ignored = {*free, *moved, *SPLITS, "model.tokenizer", *(f"train.{key}" for key in MAY_CHANGE)}
        if record.get("model") and self._model:
            ignored |= {"model.name", "model.adapter"}

        # The first release stored no "model", and no keys of a built-in task that was handed to `fit`.
        now = self._defaults() | self._keys(handed="model" in record)
        before = self._defaults() | _comparable(record["identity"])
        for key in sorted((before.keys() | now.keys()) - ignored):
            if before.get(key) != now.get(key) and secrets.MASK not in (before.get(key), now.get(key)):
                offer = f" (a new run with resume_from={self.config.output} can change it)" if key in MAY_BRANCH else ""
                return f"{key} was {before.get(key)} and is now {now.get(key)}{offer}"
        return _other_model(record["model"], self._model) if record.get("model") and self._model else None

    def other_rows(self, record: Record) -> str | None:
        """How the data differs from the record, or None. A changed tokenizer shows up here, as changed rows."""
        for key in SPLITS:
            if not self._has_same_rows(record, key):
                is_new = record["identity"].get("model.tokenizer") != self._keys().get("model.tokenizer")
                return f"{'model.tokenizer is another, and ' if is_new else ''}{key} holds other rows than before"
        changed = [name for name in self.edits(record, "contents") if name not in self.files]
        return f"{changed[0]} is not what it was" if changed else None

    def other_files(self, record: Record) -> list[str]:
        """The keys and the task's values whose files differ from the record's."""
        return [name for name in self.edits(record, "contents") if name in self.files]

    def edits(self, record: Record, part: Literal["source", "values", "contents"]) -> list[str]:
        """The names in that part of the record whose digests differ now. The task's own state is left out."""
        now = self.contents if part == "contents" else getattr(self.code, part)
        state = () if part == "source" else record.get("state", ())
        return [name for name in _differing(record.get(part, {}), now) if name not in state]

    def inputs(self) -> Iterator[tuple[str, Path]]:
        """Each local file that the recipe or the task names, with the key or the value that names it."""
        for name, value in (flatten(self._model_and_data()) | self.files).items():
            yield from ((name, file) for leaf in leaves(value) for file in files.files_named(leaf))

    def _has_same_rows(self, record: Record, key: str) -> bool:
        stored = record["identity"].get(key)
        if stored == self.splits.fingerprints[key]:
            return True
        if not (stored and self.splits.fingerprints[key]):
            return False
        if self._has_default_fingerprint and self._varies(key):
            terminal.warn(f"{key}: its rows vary from one read to the next, so only their number is compared.")
            return True
        if "source" in record:  # earlier releases stored no "source"
            return False
        if self._has_default_fingerprint:
            seed_everything(self.splits.seed)
            return stored == _released_fingerprint(peek(getattr(self.splits, SPLITS[key])))
        terminal.warn(
            f"{key} cannot be compared with the run's: an earlier release started it, which read or digested these "
            "rows in another way. If the data itself has changed, set another output."
        )
        return True

    def _varies(self, key: str) -> bool:
        """Whether the rows differ between reads, as when a dataset augments them with its own random generator."""
        return any(self.splits.read_fingerprints()[key] != self.splits.fingerprints[key] for _ in range(3))

    def _model_and_data(self) -> dict[str, Any]:
        sections = {"model": self.config.model, "data": self.config.data}
        return sections | {name: sections[name] | section.model_dump() for name, section in self._sections.items()}

    def _keys(self, handed: bool = True) -> dict[str, Any]:
        config = self.config
        sections = self._model_and_data() if handed else {"model": config.model, "data": config.data}
        keys = _flat(sections | {"train": config.train.model_dump()})
        keys |= {"task": type(self.task).__name__, "resume_from": config.resume_from}
        return _comparable(keys) | self.splits.fingerprints

    def _defaults(self) -> dict[str, Any]:
        """The value of each key that a stored run may lack: our default, or that of the task's constructor."""
        parameters = inspect.signature(type(self.task)).parameters
        own = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        sections = {name: own[name] if isinstance(own.get(name), dict) else own for name in ("model", "data")}
        for name, section in (*self._sections.items(), ("train", Train())):
            sections[name] = type(section).model_construct().model_dump()
        return _comparable(_flat(sections))

    def _find_files(self) -> dict[str, list[Any]]:
        """The task's values that name files, and the recipe's that name files or folders."""
        found: dict[str, list[Any]] = dict(self.code.files)
        # A built-in task's model is compared by its tensors, and its data by its rows.
        counted = {"model.name", "model.adapter", "model.tokenizer", *SPLITS} if self._sections else ()
        for key, value in flatten({"model": self.config.model, "data": self.config.data}).items():
            values = [] if key in counted or secrets.is_secret(key, value) else list(leaves(value))
            if any(files.files_named(leaf) or (key not in SPLITS and files.is_folder(leaf)) for leaf in values):
                found[key] = values
        return found

    def _read_contents(self) -> dict[str, str]:
        """Digests of `self.files` and of the data in memory. A folder without weights is compared by name only."""
        contents = {}
        for name, values in self.files.items():
            with suppress(OSError):  # if the task needs the file, it will say so
                parts = [list(map(files.digest_of, files.files_named(leaf))) or secrets.mask(leaf) for leaf in values]
                contents[name] = digest(parts)
        if not self._has_default_fingerprint:
            return contents
        for key, split in SPLITS.items():
            rows = getattr(self.splits, split)
            contents |= _held_in_memory(rows, key)
            if isinstance(rows, Sized):
                contents[f"{key}'s length"] = str(len(rows))
        if self.splits.training.is_streamed:  # its fingerprint covers only its first rows
            for key, value in flatten({"data": self.config.data}).items():
                if files.is_folder(value) and (shards := files.files_named(value, files.DATA_SUFFIXES)):
                    contents[f"the folder of {key}"] = digest(list(map(files.digest_of, shards)))
        return contents

    @cached_property
    def _model(self) -> dict[str, Any] | None:
        if isinstance(settings := self._sections.get("model"), Pretrained):
            name, revision, adapter = (getattr(settings, key, None) for key in ("name", "revision", "adapter"))
            return describe_model(name, settings.init == "pretrained", revision, adapter) if name else None
        name = self.config.model.get("name")  # a user's own task may mean anything by it
        is_model = isinstance(name, str) and Path(name, "config.json").is_file()
        return describe_model(str(name), weights=True) if is_model else None


def _differing(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The keys that both dicts have, but with different values."""
    return sorted(name for name in before.keys() & now.keys() if before[name] != now[name])


def _flat(sections: dict[str, Any]) -> dict[str, Any]:
    keys = flatten({name: section for name, section in sections.items() if section})
    return json.loads(json.dumps(keys, default=repr))


def _comparable(keys: dict[str, Any]) -> dict[str, Any]:
    """Masks the secrets, and shortens the two keys that hold a path, so that the project can move."""
    keys = secrets.mask(keys)
    if optimizer := keys.get("train.optimizer"):
        keys["train.optimizer"] = Path(optimizer).name
    if origin := keys.get("resume_from"):
        keys["resume_from"] = str(Path(*Path(origin).parts[-3 if Path(origin).parent.name == "checkpoints" else -1 :]))
    return keys


def _held_in_memory(dataset: Any, name: str, depth: int = 0) -> dict[str, str]:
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
    found: dict[str, str] = {}
    for key, part in parts:
        found |= _held_in_memory(part, f"{name}.{key}", depth + 1)
    return found


def describe_model(name: str, weights: bool, revision: str | None = None, adapter: str | None = None) -> dict[str, Any]:
    """The keys of the model's config, and digests of its weights that do not depend on how they are sharded."""
    from transformers.utils import cached_file

    try:
        config = json.loads(Path(str(cached_file(name, "config.json", revision=revision))).read_text())
        tensors = model_folder.stored_tensors(name, revision) if weights else {}
        for path in Path(adapter).glob("adapter_model.*") if adapter else ():
            tensors |= model_folder.mapped(path)
        sampled = _released_digest(tensors)
        whole = model_folder.digest_tensors(tensors)
    except BadInput:
        raise
    except Exception as error:  # the hub's client, safetensors and pickle share no exception type
        raise_if_connection_failed("model.name", name, error)
        raise BadInput(f"model.name: {name} cannot be read: {first_line(error)}") from None
    kept = {key: value for key, value in config.items() if key not in ("_name_or_path", "transformers_version")}
    return kept | {"weights": sampled, "whole_weights": whole}


def _other_model(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    """How two results of `describe_model` differ. Earlier releases stored no "whole_weights"."""
    before = {"whole_weights": now["whole_weights"]} | before
    for key in sorted(before.keys() | now.keys()):
        if before.get(key) != now.get(key):
            change = f"another config ({key} was {before.get(key)!s:.80} and is now {now.get(key)!s:.80})"
            return f"model.name holds {'other weights than before' if key in ('weights', 'whole_weights') else change}"
    return None


# The digests of earlier releases. They must stay as they are, so that stored runs resume.


def _released_digest(tensors: dict[str, Tensor]) -> str:
    """A digest of 16 pieces of each tensor."""
    digests, piece = [], 2**14
    for key, tensor in sorted(tensors.items()):
        hasher = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
        data = tensor.detach().flatten().view(torch.uint8).numpy()
        for start in np.linspace(0, max(len(data) - piece, 0), 16, dtype=int):
            hasher.update(data[start : start + piece].data)
        digests.append((key, hasher.hexdigest()))
    return hashlib.sha256(repr(digests).encode()).hexdigest()


def _released_fingerprint(rows: Any) -> str:
    """A digest of 1,000 evenly spaced rows."""
    hasher = hashlib.sha256(str(len(rows)).encode())
    for index in np.unique(np.linspace(0, len(rows) - 1, 1000, dtype=int)):
        for leaf in leaves(rows[int(index)]):
            if isinstance(leaf, Tensor):
                hasher.update(leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
            elif isinstance(leaf, str | bytes | int | float) or hasattr(leaf, "__array_interface__"):
                hasher.update(np.asarray(leaf).tobytes())
    return hasher.hexdigest()
