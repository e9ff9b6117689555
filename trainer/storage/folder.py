"""The run folder: who may write in it, where its run stands, and what it records."""

import fcntl
import json
import math
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from io import StringIO
from pathlib import Path
from secrets import token_hex
from typing import Any

from ruamel.yaml import YAML
from torch import nn

from trainer import recipe
from trainer.batching import count_steps
from trainer.config import Config, Plan
from trainer.errors import BadInput, TrainerError
from trainer.runtime.group import Group
from trainer.storage import checkpoint, overwrite
from trainer.storage.identity import Identity
from trainer.tasks.splits import Splits
from trainer.utils import secrets, terminal

FORMAT = 1


@dataclass(frozen=True)
class Result:
    steps: int
    metrics: dict[str, Any]  # the last value of each key
    output: Path
    plan: Plan


@dataclass(frozen=True)
class ResumePoint:
    """Where a run stands when it starts."""

    done: int = 0  # steps
    finished: bool = False  # nothing is left to do
    checkpoint: Path | None = None  # to go on from
    unlogged: dict[str, Any] | None = None  # the metrics of a step that was saved, but not yet evaluated and logged
    ends_here: bool = False  # no further step is due
    eval_losses: dict[int, float] = field(default_factory=dict)  # so far, by step
    replaces: bool = False  # the folder holds another run, which is to be overwritten


class RunFolder:
    """Every rank holds one, and the first one reads and writes. It is locked until it is closed, or that rank dies."""

    resume_point: ResumePoint

    def __init__(self, config: Config, splits: Splits, group: Group) -> None:
        self.config, self.splits, self.group, self.path = config, splits, group, Path(config.output)
        self._cleanup = ExitStack()

    def __enter__(self) -> "RunFolder":
        with self._cleanup:  # if the folder is refused
            self.resume_point = self.group.on_first_rank(self._open)
            opened = self._cleanup.pop_all()
        self._cleanup = opened
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._cleanup.close()
        if kind is None:
            self.group.gather(None)  # the first rank has let go of the folder

    def require_same_layers(self, model: nn.Module) -> None:
        self.group.on_first_rank(lambda: self.identity.require_same_layers(self.record, model))

    def begin(self, plan: Plan) -> None:
        """The run is sure to start: only now does it write, and take the place of one that it overwrites."""
        self.group.on_first_rank(lambda: self._begin(plan, self.resume_point))

    def mark_last_step(self, step: int) -> None:
        """So that a run whose last evaluation or export fails trains no further when it resumes."""
        self.group.on_first_rank(lambda: self.note(ends=[step, *self.goal()]))

    def finish(self, last: int, exported: int) -> None:
        self.group.on_first_rank(lambda: self._finish(last, exported))

    def result(self) -> Result:
        return self.group.on_first_rank(self._result)

    def goal(self) -> list[int | None]:
        """A run that ended early goes on only if one of these changes."""
        return [count_steps(self.config.train, self.splits.train), self.config.train.patience]

    def _open(self) -> ResumePoint:
        self.identity, path = Identity(self.config, self.splits), self.path
        self._record_path, self._lock_path = path / "run.json", path / ".lock"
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
        self.record = self._read_record() if others else _new_record()
        self._cleanup.callback(self._close)
        return self._find_resume_point()

    def _find_resume_point(self) -> ResumePoint:
        """It refuses a recipe or a task that does not continue the folder's run."""
        if self.config.overwrite and "identity" in self.record and not overwrite.is_done(self.record.get("launch")):
            overwrite.require_no_input_inside(self.config)
            return ResumePoint(replaces=True)
        finished = self.record["finished"] or 0
        if not (finished or checkpoint.stored(self.path / "checkpoints")):
            return ResumePoint()
        steps = count_steps(self.config.train, self.splits.train)
        if finished and self.record.get("goal") == self.goal():  # it may have ended early, and would again
            steps = finished
        self.identity.require_same(self.record, finished >= steps)
        if finished >= steps and any(self.path.glob("model/*")):
            return ResumePoint(finished, finished=True)
        path = checkpoint.latest_valid(self.path / "checkpoints")
        if finished and not path:
            lack = "its model is gone, and it has no checkpoint" if finished >= steps else "has no checkpoint"
            raise BadInput(f"output: the run in {self.path} is finished, but {lack}. Set another, or overwrite=true.")
        if not path:
            return ResumePoint()
        if (done := checkpoint.step_of(path)) > steps:
            raise BadInput(f"train.max_steps or train.epochs ends the run at step {steps}, but it is at step {done}.")
        history = [line for line in self.history() if line["step"] <= done]
        unlogged = None if any(line["step"] == done for line in history) else checkpoint.metrics_of(path)
        losses = series(history, "eval/loss")
        ends_here = done == steps or self.record.get("ends") == [done, *self.goal()]
        return ResumePoint(done, checkpoint=path, unlogged=unlogged, ends_here=ends_here, eval_losses=losses)

    def _begin(self, plan: Plan, resume_point: ResumePoint) -> None:
        """Records the run's settings, and drops the metrics of steps that will be taken again."""
        facts = self.identity.facts()
        if resume_point.replaces:
            overwrite.clear(self.path)
        history = self.history(warn=True)
        if resume_point.replaces or not (resume_point.done or facts["identity"] == self.record.get("identity")):
            self.record, history = _new_record(), []
        logged = max([self.record["logged"], *(line["step"] for line in history)])
        launch = overwrite.this_launch() if self.config.overwrite else None
        ends = self.record.get("ends") if resume_point.ends_here else None
        self.note(**facts, launch=launch, logged=logged, ends=ends, finished=None)
        kept = (line for line in history if line["step"] <= resume_point.done)
        self._write("metrics.jsonl", "".join(json.dumps(line) + "\n" for line in kept))
        self._write("plan.json", json.dumps(secrets.mask(plan.to_dict()), indent=1))
        (self.path / "deepspeed.json").unlink(missing_ok=True)
        if plan.deepspeed:
            self._write("deepspeed.json", json.dumps(secrets.mask(plan.deepspeed), indent=1))
        stored = recipe.resolved(self.config) | {"overwrite": False}  # or resuming with it would wipe the run
        YAML().dump(json.loads(json.dumps(stored, default=repr)), text := StringIO())
        self._write("recipe.yaml", text.getvalue())

    def _finish(self, last: int, exported: int) -> None:
        state = sorted({*self.record.get("state", ()), *self.identity.changed_by_run()})
        self.note(finished=last, exported=exported, goal=self.goal(), state=state)

    def _result(self) -> Result:
        metrics = {key: value for line in self.history() for key, value in line.items()}
        plan = Plan.from_dict(json.loads((self.path / "plan.json").read_text()))
        return Result(self.record["finished"], metrics, self.path, plan)

    def history(self, warn: bool = False) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl, but for garbled ones, and a last one that a kill cut short."""
        path = self.path / "metrics.jsonl"
        lines = [_parse(line) for line in path.read_bytes().split(b"\n")[:-1] if line] if path.exists() else []
        if warn and (garbled := lines.count(None)):
            terminal.warn(f"{path}: {terminal.counted(garbled, 'lines')} cannot be read, and will be left out.")
        return [line for line in lines if line]

    def note(self, **facts: Any) -> None:
        self.record |= facts
        self._write(self._record_path.name, json.dumps(self.record, indent=1))

    def _close(self) -> None:
        if not self._record_path.exists():  # the run was refused: leave nothing behind
            self._lock_path.unlink()
            if self._made and not any(self.path.iterdir()):
                self.path.rmdir()
        self._lock.close()

    def _read_record(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(self._record_path.read_text())
            if record["format"] <= FORMAT and "identity" in record:
                return record
        self._lock.close()
        raise BadInput(f"output: {self._record_path} is damaged, another program's, or from a newer release.")

    def _write(self, name: str, text: str) -> None:
        draft = self.path / f"{name}.partial"
        try:
            draft.write_text(text, encoding="utf-8")
            draft.replace(self.path / name)
        except OSError as error:
            draft.unlink(missing_ok=True)
            raise TrainerError(
                f"{self.path / name} could not be written: {error.strerror}. "
                "If the disk is full, free some space, then run the same command again."
            ) from None


def series(history: list[dict[str, Any]], key: str) -> dict[int, float]:
    """A metric by step. JSON has null for one that is not finite."""
    return {line["step"]: math.inf if line[key] is None else line[key] for line in history if key in line}


def _new_record() -> dict[str, Any]:
    return {"format": FORMAT, "wandb_id": token_hex(4), "logged": 0, "finished": None}


def _parse(text: bytes) -> dict[str, Any] | None:
    with suppress(ValueError):
        line = json.loads(text)
        if isinstance(line, dict) and isinstance(line.get("step"), int):
            return line
    return None
