"""The run folder: who may write in it, where its run stands, and what it records."""

import fcntl
import json
import math
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from io import StringIO
from pathlib import Path
from secrets import token_hex
from shutil import rmtree
from typing import Any, NoReturn

from ruamel.yaml import YAML
from torch import nn

from trainer import recipe
from trainer.config import Config
from trainer.core import checkpoint, secrets, terminal
from trainer.core.config import Train
from trainer.core.errors import BadInput, Stopped, TrainerError
from trainer.core.group import Group
from trainer.planner.plan import Plan
from trainer.runs import export
from trainer.runs.identity import EXPORT_KEYS, MAY_BRANCH, Identity
from trainer.tasks.loading import Splits

FORMAT = 1
# A run overwrites these files, and leaves any other file in its folder alone.
WRITTEN = ["recipe.yaml", "plan.json", "metrics.jsonl", "memory.png", "checkpoints/step-*"]
WRITTEN += [f"model/{name}" for name in export.USUAL_FILES]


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
    checkpoint: Path | None = None  # the checkpoint to resume from
    unlogged: dict[str, Any] | None = None  # the metrics of a step that was saved, but not yet evaluated and logged
    ends_here: bool = False  # no step is left to take, but the evaluation or the export may be
    eval_losses: dict[int, float] = field(default_factory=dict)  # `train.monitor` at each step that was evaluated
    resumes: bool = False  # the checkpoint is this run's own, and not that of `resume_from`
    extends: bool = False  # the run had finished, and now has further steps
    replaces: str = ""  # why `overwrite` replaces the run that the folder holds
    notes: dict[str, Any] | None = None  # for `Task.recall`


class RunFolder:
    """Every rank has one, but only the first rank reads and writes the folder. It locks the folder while it is open."""

    resume_point: ResumePoint

    def __init__(self, config: Config, splits: Splits, group: Group) -> None:
        self.config, self.splits, self.group, self.path = config, splits, group, Path(config.output)
        self._cleanup, self._has_begun = ExitStack(), False

    def __enter__(self) -> "RunFolder":
        with self._cleanup:  # releases the lock if the folder is refused
            self.resume_point = self.group.on_first_rank(self._open)
            if self.splits.task.recall(self.resume_point.notes):
                self.splits.reopen()
            opened = self._cleanup.pop_all()
        self._cleanup = opened
        return self

    def __exit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        with self._cleanup, suppress(TrainerError):  # a failure to write run.json must not hide the run's own error
            if self._has_begun:
                self._note_state()
                if isinstance(error, Exception) and not isinstance(error, Stopped):
                    in_data = getattr(error, "status", None) == BadInput.status or "in_data" in vars(error)
                    self.note(error="input" if in_data else "other")
        if kind is None:
            self.group.gather(None)  # wait until the first rank has released the lock

    def require_same_layers(self, model: nn.Module) -> None:
        self.group.on_first_rank(lambda: self._require_same_layers(model))

    def begin(self, plan: Plan) -> None:
        """Called once the run is sure to start. Until then, nothing in the folder is written or deleted."""
        self.group.on_first_rank(lambda: self._begin(plan, self.resume_point))

    def mark_last_step(self, step: int) -> None:
        """If the last evaluation or the export then fails, a resume repeats those and takes no further step."""
        self.group.on_first_rank(lambda: self.note(ends=[step, *self.goal()]))

    def note_state(self) -> None:
        """Records what the task itself changes as it runs, so that a resume does not take it for an edit."""
        self.group.on_first_rank(self._note_state)

    def finish(self, last: int, exported: int) -> None:
        self.group.on_first_rank(lambda: self.note(finished=last, exported=exported, goal=self.goal()))

    def result(self) -> Result:
        return self.group.on_first_rank(self._result)

    def goal(self) -> list[Any]:
        """The number of steps, and the patience. A run that stopped early continues only if one of them changes."""
        return [self.splits.training.count_steps(self.config.train), self.config.train.patience]

    def _open(self) -> ResumePoint:
        self.identity, path = Identity(self.config, self.splits), self.path
        self._record_path, self._lock_path = path / "run.json", path / ".lock"
        try:
            self._made = not path.exists()
            path.mkdir(parents=True, exist_ok=True)
            if not self._record_path.exists():
                _refuse_to_write_over(file for pattern in WRITTEN for file in path.glob(pattern))
                _refuse_to_write_over(file for file in (path / "model", path / "checkpoints") if file.is_file())
            lock = self._cleanup.enter_context(self._lock_path.open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(f"output: {path} is in use by another run. Wait for it, or set another output.") from None
        except OSError as error:
            raise BadInput(f"output: {path} cannot be used as a folder: {error.strerror}.") from None
        self._cleanup.callback(self._close)
        self.record = read_record(path, "output") if self._record_path.exists() else _new_record()
        self._expected: dict[str, str] = {}  # the digests that the model must have, once it is built

        if not (self.record["finished"] or checkpoint.stored(path / "checkpoints")):
            return self._start()
        if self.config.overwrite and (reason := self._reason_to_replace()):
            self._require_no_input_inside()
            return replace(self._start(), replaces=reason)
        return self._resume()

    def _start(self) -> ResumePoint:
        """A new run starts from nothing, or from the checkpoint that `resume_from` names."""
        if not self.config.resume_from:
            return ResumePoint()
        run, path = _find_origin(Path(self.config.resume_from).expanduser(), self.path)
        record, done = read_record(run, "resume_from"), checkpoint.step_of(path)
        if change := self._difference(record, {*MAY_BRANCH, "task", "resume_from"}):
            raise BadInput(
                f"resume_from: {change}. A run that starts from {path} may change only the rate, the schedule, the "
                "clipping and the length. To start from its weights alone, export them and name that model."
            )
        if done >= (steps := self.goal()[0]):
            raise BadInput(f"resume_from: {path} is at step {done}, but this run ends at step {steps}. Lengthen it.")
        self._note_edits(record, refuse=False)
        return ResumePoint(done, checkpoint=path, notes=record.get("notes", {}))

    def _reason_to_replace(self) -> str | None:
        """Why `overwrite` replaces the stored run. An unfinished run of the same settings resumes instead."""
        record, identity = self.record, self.identity
        if record["finished"]:
            return "it is finished"
        if checkpoint.step_of(checkpoint.stored(self.path / "checkpoints")[0]) > self.goal()[0]:
            return "it is past this run's last step"
        if change := identity.other_settings(record):
            return change
        rows, error = identity.other_rows(record), record.get("error")
        if rows and error != "input":
            return rows
        if not error and (edits := identity.edits(record, "source")):  # after an error, an edit is the repair
            return f"its task's code has changed ({', '.join(edits):.300})"

        # These can change under the same command: the user fixed a row, or the task writes a file or holds the time.
        unclear = ["its data"] if rows else identity.other_files(record)
        if not error:
            unclear += identity.edits(record, "values")
        if unclear:
            raise BadInput(
                f"overwrite: the run in {self.path} is unfinished, and differs only in {', '.join(unclear):.300}. To "
                f"go on with it, drop overwrite. To start afresh, set another output or delete {self.path}/checkpoints."
            )
        return None

    def _resume(self) -> ResumePoint:
        """Where the stored run stands. It refuses a recipe or a task that would not continue that run."""
        record, train, steps = self.record, self.config.train, self.goal()[0]
        finished = record["finished"] or 0
        # If it stopped early, the same goal would stop it there again.
        if finished and record.get("goal") == self.goal():
            steps = finished
        if change := self._difference(record):
            self._refuse(change)
        self._note_edits(record, refuse=finished >= steps)
        export_keys = {key: record["identity"].get(f"train.{key}", getattr(Train(), key)) for key in EXPORT_KEYS}
        is_exported = any(self.path.glob("model/*")) and export_keys == train.model_dump(include=EXPORT_KEYS)
        if finished >= steps and is_exported:
            return ResumePoint(finished, finished=True, notes=record.get("notes", {}))

        path = checkpoint.latest_valid(self.path / "checkpoints")
        if finished and not path:
            raise BadInput(
                f"output: the run in {self.path} is finished, and has no checkpoint to go on from or to export again. "
                "Set another, or overwrite=true."
            )
        if not path:
            return self._start()
        if (done := checkpoint.step_of(path)) > steps:
            raise BadInput(f"train.max_steps or train.epochs ends the run at step {steps}, but it is at step {done}.")
        history = [line for line in self.history() if line["step"] <= done]
        ends_here = done == steps or record.get("ends") == [done, *self.goal()]
        return ResumePoint(
            done,
            checkpoint=path,
            resumes=True,
            extends=bool(finished) and not ends_here,
            unlogged=None if any(line["step"] == done for line in history) else checkpoint.metrics_of(path),
            ends_here=ends_here,
            eval_losses=monitored(history, train.monitor),
            notes=record.get("notes", {}),
        )

    def _difference(self, record: dict[str, Any], free: Collection[str] = ()) -> str | None:
        """The change that prevents a resume from `record`, if any. After a bad row, the data is allowed to change."""
        if change := self.identity.other_settings(record, free):
            return change
        edited = self.identity.other_files(record)
        change = self.identity.other_rows(record) or (f"{edited[0]} is not what it was" if edited else None)
        if change and record.get("error") == "input":
            terminal.warn(f"{change}. Bad input ended the run, so it goes on at the same position in the new data.")
            return None
        return change

    def _note_edits(self, record: dict[str, Any], refuse: bool) -> None:
        """A run with steps left goes on with an edited task. A finished one is refused, as its result is stale."""
        for name in sorted(self.identity.files.keys() & record.get("state", ())):
            terminal.warn(f"The file of {name} changed while the run ran, as a log does, so it is not compared.")
        if "source" not in record and self.identity.code.source:
            terminal.warn("The run was started by an earlier release, so an edit to the task's code cannot be seen.")
        edits = ", ".join([*self.identity.edits(record, "source"), *self.identity.edits(record, "values")])
        if edits and refuse:
            self._refuse(f"task: its code has changed ({edits:.300})")
        self._expected = {key: record[key] for key in (["frozen", "layers"] if edits else ["frozen"]) if key in record}
        if edits:
            terminal.warn(f"The task's code has changed ({edits:.300}). The run goes on with the new code.")

    def _require_same_layers(self, model: nn.Module) -> None:
        """Refuses changed layers without weights, or changed frozen weights. Loading a checkpoint notices neither."""
        self.identity.note_model(model)
        for key, digest in self._expected.items():
            if self.identity.built.get(key) != digest:
                self._refuse(f"model: it has other {'layers' if key == 'layers' else 'frozen weights'} than before")

    def _refuse(self, change: str) -> NoReturn:
        afresh = f"delete {self.path / 'checkpoints'}" if self.config.overwrite else "add overwrite=true"
        raise BadInput(
            f"{change}, so the run in {self.path} cannot go on. Restore it; or, for a new run, set another output or "
            f"{afresh}."
        )

    def _require_no_input_inside(self) -> None:
        doomed = [(self.path / name).resolve() for name in ("model", "checkpoints")]
        for name, file in self.identity.inputs():
            if any(file.resolve().is_relative_to(path) for path in doomed):
                raise BadInput(f"overwrite would delete {file}, which the new run reads as {name}. Set another output.")

    def _clear(self) -> None:
        """Deletes the stored run's checkpoints, wandb files, plot and export. `_begin` writes over the rest."""
        try:
            folder = self.path / "checkpoints"
            for path in [*checkpoint.stored(folder), *folder.glob("damaged-step-*")]:
                checkpoint.remove(path)
            for path in self.path.glob(f"wandb/*run-*-{self.record['wandb_id']}*"):
                rmtree(path)
            (self.path / "memory.png").unlink(missing_ok=True)
            export.remove(self.path / "model")
        except OSError as error:
            raise TrainerError(f"overwrite: {error.filename} could not be deleted: {error.strerror}.") from None

    def _begin(self, plan: Plan, start: ResumePoint) -> None:
        """Records the run's settings, and drops the metrics of steps that will be taken again."""
        facts, history, old = self.identity.facts(), self.history(warn=True), self.record
        deepspeed = self.path / "deepspeed.json"
        wrote_deepspeed = (self.path / "plan.json").exists() and self._stored_plan().deepspeed
        if plan.deepspeed and not wrote_deepspeed and deepspeed.exists():
            _refuse_to_write_over([deepspeed])
        if start.replaces:
            terminal.say(f"overwrite=true replaces the run in {self.path}: {start.replaces}.")
            self._clear()

        self.record = _new_record() | facts
        if start.resumes or (facts["identity"] == old.get("identity") and not self.config.overwrite):
            # wandb already has the steps up to `logged`.
            logged = max([old["logged"], *(line["step"] for line in history)])
            self.record |= {"wandb_id": old["wandb_id"], "logged": logged}
        if start.resumes and "contents" in old:  # if a file was absent at the first start, the task wrote it
            inputs = {name: digest for name, digest in facts["contents"].items() if name in old["contents"]}
            self.record |= {"contents": inputs, "state": old.get("state", [])}
        self.note(notes=self.splits.task.notes(), ends=old.get("ends") if start.ends_here else None)
        self._has_begun = True
        if "identity" not in old:
            export.remove(self.path / "model")  # deletes nothing, and records that no file there is ours

        kept = (line for line in history if start.resumes and line["step"] <= start.done)
        self._write("metrics.jsonl", "".join(json.dumps(line) + "\n" for line in kept))
        self._write("plan.json", json.dumps(secrets.mask(plan.to_dict()), indent=1))
        if plan.deepspeed:
            self._write(deepspeed.name, json.dumps(secrets.mask(plan.deepspeed), indent=1))
        elif wrote_deepspeed:
            deepspeed.unlink(missing_ok=True)
        stored = recipe.resolved(self.config) | {"overwrite": False}  # or a rerun of it would replace a finished run
        YAML().dump(stored, text := StringIO())
        self._write("recipe.yaml", text.getvalue())

    def _note_state(self) -> None:
        state = set(self.record.get("state", ()))
        if changed := self.identity.changed_by_run() - state:
            self.note(state=sorted(state | changed))

    def _stored_plan(self) -> Plan:
        return Plan.from_dict(json.loads((self.path / "plan.json").read_text()))

    def _result(self) -> Result:
        metrics = {key: value for line in self.history() for key, value in line.items()}
        return Result(self.record["finished"], metrics, self.path, self._stored_plan())

    def history(self, warn: bool = False) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl. Garbled ones are left out, as is a last one that a kill cut short."""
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


def read_record(run: Path, key: str) -> dict[str, Any]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((run / "run.json").read_text())
        if record["format"] <= FORMAT and "identity" in record:
            return record
    raise BadInput(f"{key}: {run / 'run.json'} is missing, damaged, another program's, or from a newer release.")


def _find_origin(named: Path, output: Path) -> tuple[Path, Path]:
    """The run folder and the checkpoint that `resume_from` names. That folder is only read."""
    run = named.parents[1] if named.parent.name == "checkpoints" and named.name.startswith("step-") else named
    if run.resolve() == output.resolve():
        raise BadInput(f"resume_from starts a new run, so output must be another folder than {run}.")
    if not (kept := checkpoint.stored(run / "checkpoints")):
        raise BadInput(f"resume_from: {run} has no checkpoint. Name a run's output, or its checkpoints/step-N.")
    path, names = kept[0] if named == run else named, ", ".join(path.name for path in kept)
    if path not in kept:
        raise BadInput(f"resume_from: {run} has not kept {path.name}. It has {names}; train.keep says how many.")
    if damage := checkpoint.damage_of(path):
        raise BadInput(f"resume_from: {path} is damaged ({damage}). Name another of {names} in {path.parent}.")
    return run, path


def _refuse_to_write_over(files: Iterable[Path]) -> None:
    if file := min(files, default=None):
        raise BadInput(
            f"output: the run would write over {file}, which it did not make. Move it, or set another output."
        )


def series(history: list[dict[str, Any]], key: str) -> dict[int, float]:
    """A metric by step. JSON has null for one that is not finite."""
    return {line["step"]: math.inf if line[key] is None else line[key] for line in history if key in line}


def monitored(history: list[dict[str, Any]], key: str) -> dict[int, float]:
    """A metric at the steps that were evaluated."""
    return series([line for line in history if "eval/loss" in line], key)


def _new_record() -> dict[str, Any]:
    return {"format": FORMAT, "wandb_id": token_hex(4), "logged": 0, "finished": None}


def _parse(text: bytes) -> dict[str, Any] | None:
    with suppress(ValueError):
        line = json.loads(text)
        if isinstance(line, dict) and isinstance(line.get("step"), int):
            return line
    return None
