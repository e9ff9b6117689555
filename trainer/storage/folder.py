"""The run folder: who may write in it, and whether a recipe continues the run that it holds."""

import fcntl
import json
import secrets
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from trainer import nested, recipe
from trainer.config import Config
from trainer.errors import BadInput
from trainer.plans import Plan
from trainer.storage import checkpoint
from trainer.tasks.settings import BUILT_IN
from trainer.tasks.splits import Splits

FORMAT = 1
MAY_CHANGE = {"epochs", "max_steps", "eval_every", "save_every", "keep"}  # of the `train` keys


def identify(config: Config, splits: Splits) -> dict[str, Any]:
    """Everything that decides a run's result, by key. Data counts by its content, wherever it lies."""
    sections = {"model": config.model, "data": config.data, "train": config.train.model_dump(exclude=MAY_CHANGE)}
    keys = nested.flatten({name: section for name, section in sections.items() if section})
    identity = {"task": type(splits.task).__name__, **nested.redact(keys), **splits.fingerprints}
    return json.loads(json.dumps(identity, default=repr))


class RunFolder:
    """Only the first rank opens it. It is locked until it is closed, or the process dies."""

    def __init__(self, path: Path) -> None:
        self.path, self._record_path, self._lock_path = path, path / "run.json", path / ".lock"
        try:
            self._made = not path.exists()
            path.mkdir(parents=True, exist_ok=True)
            others = sorted({entry.name for entry in path.iterdir()} - {".lock", "run.json.partial"})
            if others and not self._record_path.exists():
                raise BadInput(f"output: {path} holds other files, such as {others[0]}. Name an empty or new folder.")
            self._lock = self._lock_path.open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(f"output: {path} is in use by another run. Wait for it, or set another output.") from None
        except OSError as error:
            raise BadInput(f"output: {path} cannot be used as a folder: {error.strerror}.") from None
        self.record: dict[str, Any] = {
            "format": FORMAT,
            "wandb_id": secrets.token_hex(4),
            "logged": 0,
            "finished": None,
        }
        if others:
            self.record = self._read_record()

    @property
    def has_progress(self) -> bool:
        return bool(self.record["finished"] or checkpoint.stored(self.path / "checkpoints"))

    def require_same(self, identity: dict[str, Any]) -> None:
        stored = self.record["identity"]
        # A key that only one side has is one that a later release added, unless a user's own task owns it.
        keys = identity.keys() | stored.keys() if self.record.get("own_task") else identity.keys() & stored.keys()
        for key in sorted(keys, key=lambda key: (key in ("data.train", "data.eval"), key)):
            if stored.get(key) != identity.get(key):
                change = f"was {stored.get(key)} and is now {identity.get(key)}"
                raise BadInput(
                    f"{key} {'holds other rows than before' if key in ('data.train', 'data.eval') else change}, so "
                    f"the run in {self.path} cannot go on. Restore it, or set another output for a new run."
                )

    def begin(self, config: Config, plan: Plan, identity: dict[str, Any], done: int) -> None:
        """Records the run's settings, and drops the metrics of steps that will be taken again."""
        history = self.history()
        if not done and identity != self.record.get("identity", identity):
            self.record["wandb_id"], self.record["logged"], history = secrets.token_hex(4), 0, []
        logged = max([self.record["logged"], *(line["step"] for line in history)])
        self.note(identity=identity, own_task=config.task not in BUILT_IN, logged=logged, finished=None)
        self._write("metrics.jsonl", "".join(json.dumps(line) + "\n" for line in history if line["step"] <= done))
        self._write("plan.json", json.dumps(nested.redact(plan.to_dict()), indent=1))
        (self.path / "deepspeed.json").unlink(missing_ok=True)
        if plan.deepspeed:
            self._write("deepspeed.json", json.dumps(nested.redact(plan.deepspeed), indent=1))
        YAML().dump(json.loads(json.dumps(recipe.resolved(config), default=repr)), self.path / "recipe.yaml")

    def history(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl, but for a last one that a kill cut short."""
        path = self.path / "metrics.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1] if line] if path.exists() else []

    def note(self, **facts: Any) -> None:
        self.record |= facts
        self._write(self._record_path.name, json.dumps(self.record, indent=1))

    def close(self) -> None:
        if not self._record_path.exists():  # the run was refused: leave nothing behind
            self._lock_path.unlink()
            if self._made and not any(self.path.iterdir()):
                self.path.rmdir()
        self._lock.close()

    def _read_record(self) -> dict[str, Any]:
        try:
            record = json.loads(self._record_path.read_text())
            if record["format"] <= FORMAT and "identity" in record:
                return record
        except (ValueError, KeyError, TypeError):
            pass
        self._lock.close()
        raise BadInput(f"output: {self._record_path} is damaged, another program's, or from a newer release.")

    def _write(self, name: str, text: str) -> None:
        draft = self.path / f"{name}.partial"
        draft.write_text(text)
        draft.replace(self.path / name)
