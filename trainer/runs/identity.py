"""A run's identity: the settings, model, data and code that decide its result. A resume compares it with run.json."""

import hashlib
import inspect
import json
from collections.abc import Collection, Iterable, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from trainer.config import Config, TrainKeys
from trainer.core import secrets, terminal
from trainer.core.content import MAX_DEPTH, digest, is_array
from trainer.core.data import peek
from trainer.core.errors import BadInput, first_line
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
# These keys may also change when `resume_from` starts a new run from a stored checkpoint.
MAY_BRANCH = {"train.lr", "train.min_lr", "train.schedule", "train.warmup_steps", "train.clip"}
SPLITS = {"data.train": "train", "data.eval": "eval"}
FEW = 16  # a dataset's list or dict longer than this is hashed whole; a shorter one is searched for arrays

Record = dict[str, Any]  # a run folder's run.json


@dataclass(frozen=True)
class Changes:
    """How a run differs from a stored one. If its settings differ, nothing else is compared."""

    settings: str | None = None  # a message that says which recipe key, or what in the base model, differs
    rows: str | None = None  # a message that says which data differs
    files: list[str] = field(default_factory=list)  # the recipe keys and task attributes whose file has changed
    source: list[str] = field(default_factory=list)  # the task's functions and classes that were edited
    values: list[str] = field(default_factory=list)  # the task's constants and attributes that have changed


class Identity:
    """Describes this run and compares it with a stored one. Files count by content, not path; secrets are ignored."""

    def __init__(self, config: Config, splits: Splits) -> None:
        self.config, self.splits, self.task = config, splits, splits.task
        # Read a built-in task's `model` and `data` keys from the task: if it was handed to `fit`, the recipe has none.
        held = {"model": getattr(self.task, "settings", None), "data": getattr(self.task, "data", None)}
        self._sections: dict[str, Section] = {k: v for k, v in held.items() if isinstance(v, Pretrained | Data)}
        self._in_recipe = {"model": config.model, "data": config.data}
        self._in_task = {name: self._in_recipe[name] | section.model_dump() for name, section in self._sections.items()}
        self._has_default_fingerprint = getattr(self.task.data_fingerprint, "__func__", None) is Task.data_fingerprint
        file, _, name = config.train.optimizer.rpartition(":")
        self._optimizer = getattr(import_place(file, "train.optimizer"), name, None) if file.endswith(".py") else None

        # Hash the code and the files now, before the run can change the task or its data.
        self._code = TaskCode(self.task, self._optimizer)
        self._files = self._code.files | self._files_in_recipe()
        self._contents = self._read_contents()

    @cached_property
    def facts(self) -> Record:
        """Returns the identity as run.json stores it. It is lazy, because it reads the data and the base model."""
        return {
            "identity": self._keys(self._in_recipe | self._in_task) | self.splits.fingerprints,
            "model": self._describe_model(),
            "contents": self._contents | self.task.file_digests(),
            "source": self._code.source,
            "constants": self._code.values,
        }

    def facts_of(self, model: nn.Module) -> Record:
        """Hashes what loading a checkpoint does not check: the layers' types, and any unsaved frozen weights."""
        layers = [(name, type(module).__name__) for name, module in model.named_modules()]
        facts = {"layers": hashlib.sha256(repr(layers).encode()).hexdigest()}
        is_built_in = bool(self._sections)  # if so, `describe_model` has already hashed the weights
        if not (self.task.saves_frozen or is_built_in):
            facts["frozen"] = digest([p.data for p in model.parameters() if not p.requires_grad])
        return facts

    def changed_by_run(self) -> set[str]:
        """Names the task's values and files that have changed since the run started, such as a counter or a log."""
        values = _differing(self._code.values, TaskCode(self.task, self._optimizer).values)
        return {*values, *_differing(self._contents, self._read_contents())}

    def inputs(self) -> list[tuple[str, Path]]:
        """Lists each local file that the recipe or the task names, as (the key or attribute, the file's path)."""
        named = (flatten(self._in_recipe | self._in_task) | self._files).items()
        return [(name, file) for name, value in named for leaf in leaves(value) for file in files.files_named(leaf)]

    def compare(self, record: Record, free: Collection[str] = ()) -> Changes:
        """Returns how this run differs from `record`, ignoring the keys in `free`. Warns of what it cannot compare."""
        state, stored = set(record.get("state", ())), record.get("contents", {})
        contents = _differing(stored, self.facts["contents"], state)
        # A file's path may change on a resume if its content is the same, or if bad input ended the stored run.
        movable = stored.keys() & self.facts["contents"].keys()
        if record.get("error") != "input":
            movable -= set(contents)
        if settings := self._other_settings(record, {*free, *movable}):
            return Changes(settings)

        for name in sorted(state & self._files.keys()):
            terminal.warn(f"The file of {name} changed while the run ran, as a log does, so it is not compared.")
        code = record if "constants" in record else {}  # code hashes from earlier releases cannot be compared
        if self._code.source and (self._code.unread or not code):
            cause = f"{self._code.unread[0]} has no source file" if code else "An earlier release started the run"
            terminal.warn(f"{cause}, so an edit to the task's code cannot be seen.")
        in_memory = [f"{name} has changed" for name in contents if name not in self._files]
        return Changes(
            rows=self._other_rows(record) or min(in_memory, default=None),
            files=[name for name in contents if name in self._files],
            source=_differing(code.get("source", {}), self._code.source),
            values=_differing(code.get("constants", {}), self._code.values, state),
        )

    def _other_settings(self, record: Record, free: set[str]) -> str | None:
        has_models = record.get("model") and self.facts["model"]
        ignored = {*free, *SPLITS, "model.tokenizer", *(f"train.{key}" for key in MAY_CHANGE)}
        if has_models:
            ignored |= {"model.name", "model.adapter"}
        # The first release's run.json has no "model", and holds only the recipe's keys, so compare only those.
        now = self._defaults() | (self.facts["identity"] if "model" in record else self._keys(self._in_recipe))
        before = self._defaults() | _comparable(record["identity"])
        for key in sorted((before.keys() | now.keys()) - ignored):
            if before.get(key) != now.get(key) and secrets.MASK not in (before.get(key), now.get(key)):
                offer = f" (a new run with resume_from={self.config.output} can change it)" if key in MAY_BRANCH else ""
                return f"{key} was {before.get(key)} and is now {now.get(key)}{offer}"
        return _other_model(record["model"], self.facts["model"]) if has_models else None

    def _other_rows(self, record: Record) -> str | None:
        """Says which split's rows differ from the stored run's, or returns None. A new tokenizer changes rows too."""
        is_new = record["identity"].get("model.tokenizer") != self.facts["identity"].get("model.tokenizer")
        for key in SPLITS:
            if not self._has_same_rows(record, key):
                return f"{key} holds other rows than before" + (", and model.tokenizer has changed" if is_new else "")
        return None

    def _has_same_rows(self, record: Record, key: str) -> bool:
        before, now = record["identity"].get(key), self.splits.fingerprints[key]
        if before == now or not (before and now):
            return before == now
        if self._has_default_fingerprint and any(self.splits.read_fingerprints()[key] != now for _ in range(3)):
            # Fingerprints differ between reads when a dataset augments its rows with its own random generator.
            terminal.warn(f"{key}: its rows vary from one read to the next, so only their number is compared.")
            return True
        if "source" in record:  # only current releases store "source", so the mismatch is a real change of data
            return False
        if self._has_default_fingerprint:
            seed_everything(self.splits.seed)
            return before == _released_fingerprint(peek(getattr(self.splits, SPLITS[key])))
        terminal.warn(
            f"{key} cannot be compared with the run's: an earlier release started it, which read or digested these "
            "rows in another way. If the data itself has changed, set another output."
        )
        return True

    def _keys(self, sections: dict[str, Any]) -> dict[str, Any]:
        others = {"task": type(self.task).__name__, "resume_from": self.config.resume_from}
        return _comparable(sections | {"train": self.config.train.model_dump()} | others)

    def _defaults(self) -> dict[str, Any]:
        """Returns defaults for the keys that a stored run may lack: the trainer's, or the task constructor's."""
        parameters = inspect.signature(type(self.task)).parameters
        own = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        sections = {name: own[name] if isinstance(own.get(name), dict) else own for name in ("model", "data")}
        for name, section in (*self._sections.items(), ("train", TrainKeys())):
            sections[name] = type(section).model_construct().model_dump()
        return _comparable(sections)

    def _files_in_recipe(self) -> dict[str, list[Any]]:
        """Returns the recipe keys that name files or folders, except a built-in task's model and splits."""
        skipped = {"model.name", "model.adapter", "model.tokenizer", *SPLITS} if self._sections else ()
        found = {}
        for key, value in flatten(self._in_recipe).items():
            values = [] if key in skipped or secrets.is_secret(key, value) else list(leaves(value))
            if any(files.files_named(leaf) or (key not in SPLITS and files.is_folder(leaf)) for leaf in values):
                found[key] = values
        return found

    def _read_contents(self) -> dict[str, str]:
        """Hashes the named files and the datasets' in-memory data. A folder with no weights counts by its name only."""
        contents = {}
        for name, values in self._files.items():
            with suppress(OSError):  # an unreadable file is reported when the task opens it
                parts = [files.digests_of(files.files_named(leaf)) or secrets.mask(leaf) for leaf in values]
                contents[name] = digest(parts)
        if not self._has_default_fingerprint:
            return contents
        for key, split in SPLITS.items():
            rows = getattr(self.splits, split)
            contents |= _held_in_memory(rows, key)
            if isinstance(rows, Sized):
                contents[f"{key}'s length"] = str(len(rows))
        if self.splits.training.is_streamed:  # a stream's fingerprint covers only its first rows, so hash its files
            for key, value in flatten(self.config.data, "data.").items():
                if files.is_folder(value) and (found := files.files_named(value, files.DATA_SUFFIXES)):
                    contents[f"the folder of {key}"] = digest(files.digests_of(found))
        return contents

    def _describe_model(self) -> dict[str, Any] | None:
        if isinstance(settings := self._sections.get("model"), Pretrained):
            name, revision, adapter = (getattr(settings, key, None) for key in ("name", "revision", "adapter"))
            return describe_model(name, settings.init == "pretrained", revision, adapter) if name else None
        name = self.config.model.get("name")  # in a user's task, this may not be a Hugging Face model
        is_model = isinstance(name, str) and Path(name, "config.json").is_file()
        return describe_model(str(name), weights=True) if is_model else None


def _differing(before: dict[str, Any], now: dict[str, Any], ignored: Collection[str] = ()) -> list[str]:
    """Returns the keys that both dicts have, but with different values."""
    return sorted(name for name in before.keys() & now.keys() if before[name] != now[name] and name not in ignored)


def _comparable(keys: dict[str, Any]) -> dict[str, Any]:
    """Flattens `keys` to JSON values and masks secrets. Paths are shortened, so that a moved project still resumes."""
    keys = {key: value for key, value in flatten(keys).items() if value != {}}
    keys = secrets.mask(json.loads(json.dumps(keys, default=repr)))
    if optimizer := keys.get("train.optimizer"):
        keys["train.optimizer"] = Path(optimizer).name
    if keys.get("resume_from"):
        origin = Path(keys["resume_from"])
        keys["resume_from"] = "/".join(origin.parts[-3:]) if origin.parent.name == "checkpoints" else origin.name
    return keys


def _held_in_memory(dataset: Any, name: str, depth: int = 0) -> dict[str, str]:
    """Hashes the arrays, tables and long lists that a dataset object keeps in memory, keyed by attribute path."""
    if type(dataset).__module__ == "datasets.arrow_dataset":
        batches = () if dataset.cache_files else dataset.with_format("arrow").iter(1000)
        return {name: digest([digest(batch.to_pydict()) for batch in batches])}
    if is_array(dataset) or (isinstance(dataset, Mapping | list | tuple) and len(dataset) > FEW):
        return {name: digest(dataset)} if depth else {}  # at depth 0, the split's fingerprint already covers it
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
    """Returns the model's config, plus hashes of its weights that do not depend on how they are sharded into files."""
    from transformers.utils import cached_file

    try:
        config = json.loads(Path(str(cached_file(name, "config.json", revision=revision))).read_text())
        tensors = model_folder.stored_tensors(name, revision) if weights else {}
        for path in Path(adapter).glob("adapter_model.*") if adapter else ():
            tensors |= model_folder.mapped(path)
        digests = {"weights": _released_digest(tensors), "whole_weights": model_folder.digest_tensors(tensors)}
    except BadInput:
        raise
    except Exception as error:  # the hub's client, safetensors and pickle share no exception type
        raise_if_connection_failed("model.name", name, error)
        raise BadInput(f"model.name: {name} cannot be read: {first_line(error)}") from None
    return {k: v for k, v in config.items() if k not in ("_name_or_path", "transformers_version")} | digests


def _other_model(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    """Says how two results of `describe_model` differ, or returns None. `before` may lack "whole_weights"."""
    for key in sorted((before.keys() | now.keys()) - {"weights", "whole_weights"}):
        if before.get(key) != now.get(key):
            change = f"{key} was {before.get(key)!s:.80} and is now {now.get(key)!s:.80}"
            return f"model.name holds another config ({change})"
    return "model.name holds other weights than before" if _differing(before, now) else None


# The hashes that earlier releases stored. Do not change them, or those releases' runs will not resume.


def _released_digest(tensors: dict[str, Tensor]) -> str:
    """Hashes 16 evenly spaced pieces of each tensor, of 16 KiB each."""
    digests, piece = [], 2**14
    for key, tensor in sorted(tensors.items()):
        hasher = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
        data = tensor.detach().flatten().view(torch.uint8).numpy()
        for start in np.linspace(0, max(len(data) - piece, 0), 16, dtype=int):
            hasher.update(data[start : start + piece].data)
        digests.append((key, hasher.hexdigest()))
    return hashlib.sha256(repr(digests).encode()).hexdigest()


def _released_fingerprint(rows: Any) -> str:
    hasher = hashlib.sha256(str(len(rows)).encode())
    for index in np.unique(np.linspace(0, len(rows) - 1, 1000, dtype=int)):
        for leaf in leaves(rows[int(index)]):
            if isinstance(leaf, Tensor):
                hasher.update(leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
            elif isinstance(leaf, str | bytes | int | float) or hasattr(leaf, "__array_interface__"):
                hasher.update(np.asarray(leaf).tobytes())
    return hasher.hexdigest()
