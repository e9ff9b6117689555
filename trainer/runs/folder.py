"""The run folder: locking it, deciding whether its run starts afresh or resumes, and recording the run."""

import fcntl
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from io import StringIO
from pathlib import Path
from secrets import token_hex
from shutil import rmtree
from typing import Any, NoReturn

from ruamel.yaml import YAML
from torch import nn

from trainer import recipe
from trainer.config import Config, TrainKeys
from trainer.core import checkpoint, secrets, terminal
from trainer.core.errors import BadInput, Stopped, TrainerError
from trainer.core.group import Group, is_on_all_ranks
from trainer.planner.plan import Plan
from trainer.runs import export
from trainer.runs.identity import EXPORT_KEYS, MAY_BRANCH, Changes, Identity, Record
from trainer.tasks.loading import Splits

FORMAT = 1
# A run overwrites these files, and leaves any other file in its folder alone.
WRITTEN = ["recipe.yaml", "plan.json", "metrics.jsonl", "memory.png", "checkpoints/step-*"]
WRITTEN += [f"model/{name}" for name in export.USUAL_FILES]


@dataclass(frozen=True)
class Result:
    steps: int
    metrics: dict[str, Any]  # the last logged value of each metric
    output: Path
    plan: Plan


@dataclass(frozen=True)
class Start:
    """Where a run stands when it starts."""

    done: int = 0  # the number of steps already taken
    finished: bool = False  # nothing is left to do
    checkpoint: Path | None = None
    resumes: bool = False  # the checkpoint is this run's own, and not the one that `resume_from` names
    unlogged: bool = False  # the checkpoint's step was saved, but the run died before logging it
    ends_here: bool = False  # no steps are left, though the last evaluation or the export may still be due
    extends: bool = False  # the run had finished, and the recipe now asks for more steps
    scores: dict[int, float] = field(default_factory=dict)  # `train.monitor` at each step that was evaluated
    replaces: str = ""  # why `overwrite` replaces the run that the folder holds
    notes: dict[str, Any] | None = None  # the stored `Task.notes`, to pass to `Task.recall`


class RunFolder:
    """All ranks enter `opened`, which sets `start` on each. Only the first rank reads and writes the folder."""

    start: Start

    def __init__(self, config: Config, splits: Splits, group: Group) -> None:
        self.config, self.splits, self.group = config, splits, group
        self.path, self.checkpoints = Path(config.output), Path(config.output, "checkpoints")
        self._has_begun = False
        self._expected: Record = {}  # the digests that `Identity.facts_of` must return for the built model

    @cached_property
    def steps(self) -> int:
        return self.splits.training.count_steps(self.config.train)

    @property
    def goal(self) -> list[Any]:
        """Returns [steps, patience]. A run that stopped early continues only if one of the two has changed."""
        return [self.steps, self.config.train.patience]

    @contextmanager
    def opened(self) -> Iterator["RunFolder"]:
        """Locks the folder, and works out `start`. Nothing in the folder is changed until `begin` is called."""
        with self._leaving_together(), ExitStack() as cleanup:
            self.start = self.group.on_first_rank(lambda: self._open(cleanup))
            if self.splits.task.recall(self.start.notes):
                self.splits.reopen()
            cleanup.push(self._note_end)
            yield self

    @contextmanager
    def _leaving_together(self) -> Iterator[None]:
        """Waits for rank 0 to close the run's files, since a launcher kills it soon after another rank has ended."""
        try:
            yield
        except Exception as error:
            if is_on_all_ranks(error, self.group):
                self.group.gather(None)
            raise
        self.group.gather(None)

    def _open(self, cleanup: ExitStack) -> Start:
        self.identity = Identity(self.config, self.splits)
        cleanup.enter_context(_locked(self.path))
        if (self.path / "run.json").exists():
            self.record = read_record(self.path, "output")
        else:
            self.record = _new_record()
            _refuse_to_write_over(file for pattern in WRITTEN for file in self.path.glob(pattern))
            _refuse_to_write_over(file for file in (self.path / "model", self.checkpoints) if file.is_file())

        if not (self.record["finished"] or checkpoint.stored(self.checkpoints)):
            return self._new_run()
        if self.config.overwrite and (reason := self._reason_to_replace()):
            doomed = (self.path / "model").resolve(), self.checkpoints.resolve()
            for name, file in self.identity.inputs():
                if any(map(file.resolve().is_relative_to, doomed)):
                    raise BadInput(f"overwrite would delete {file}, which the run reads as {name}. Set another output.")
            return replace(self._new_run(), replaces=reason)
        return self._resume()

    # Where the run starts

    @cached_property
    def _changes(self) -> Changes:
        return self.identity.compare(self.record)

    def _new_run(self) -> Start:
        """Returns the Start of a new run: from scratch, or from the checkpoint that `resume_from` names."""
        self._expected = {}
        if not self.config.resume_from:
            return Start()
        run, path = _find_origin(Path(self.config.resume_from).expanduser(), self.path)
        record, done = read_record(run, "resume_from"), checkpoint.step_of(path)
        if change := self._obstacle(record, self.identity.compare(record, {*MAY_BRANCH, "task", "resume_from"})):
            raise BadInput(
                f"resume_from: {change}. A run that starts from {path} may change only the rate, the schedule, the "
                "clipping and the length. To start from its weights alone, export them and name that model."
            )
        if done >= self.steps:
            raise BadInput(f"resume_from: {path} is at step {done}, but this run ends at step {self.steps}.")
        return Start(done, checkpoint=path, notes=record.get("notes", {}))

    def _reason_to_replace(self) -> str | None:
        """Returns why `overwrite` replaces the stored run, or None to resume it, if it is unfinished and unchanged."""
        if self.record["finished"]:
            return "it is finished"
        if checkpoint.step_of(checkpoint.stored(self.checkpoints)[0]) > self.steps:
            return "it is past this run's last step"
        changes, error = self._changes, self.record.get("error")
        if changes.settings or (changes.rows and error != "input"):
            return changes.settings or changes.rows
        if changes.source and not error:  # after an error, assume that the edit fixes it, and resume
            return f"its task's code has changed ({', '.join(changes.source):.300})"

        # These changes may be harmless, such as a corrected row or a timestamp, so the user must decide.
        unclear = ["its data"] if changes.rows else changes.files + ([] if error else changes.values)
        if unclear:
            raise BadInput(
                f"overwrite: the run in {self.path} is unfinished, and differs only in {', '.join(unclear):.300}. To "
                f"go on with it, drop overwrite. To start afresh, set another output or delete {self.checkpoints}."
            )
        return None

    def _resume(self) -> Start:
        record, train = self.record, self.config.train
        finished = record["finished"] or 0
        # A run that stopped early stays finished at that step, unless its steps or patience have changed.
        steps = finished if finished and record.get("goal") == self.goal else self.steps
        if change := self._obstacle(record, self._changes, is_finished=finished >= steps):
            self._refuse(change)
        export_keys = {key: record["identity"].get(f"train.{key}", getattr(TrainKeys(), key)) for key in EXPORT_KEYS}
        is_exported = any(self.path.glob("model/*")) and export_keys == train.model_dump(include=EXPORT_KEYS)
        if finished >= steps and is_exported:
            return Start(finished, finished=True, notes=record.get("notes", {}))

        path = checkpoint.latest_valid(self.checkpoints)
        if finished and not path:
            raise BadInput(
                f"output: the run in {self.path} is finished, and has no checkpoint to go on from or to export again. "
                "Set another, or overwrite=true."
            )
        if not path:
            return self._new_run()
        if (done := checkpoint.step_of(path)) > steps:
            raise BadInput(f"train.max_steps or train.epochs ends the run at step {steps}, but it is at step {done}.")
        history = [line for line in self.history() if line["step"] <= done]
        ends_here = done == steps or record.get("ends") == [done, *self.goal]
        return Start(
            done,
            checkpoint=path,
            resumes=True,
            unlogged=done not in series(history, "step"),
            ends_here=ends_here,
            extends=bool(finished) and not ends_here,
            scores=series([line for line in history if "eval/loss" in line], train.monitor),
            notes=record.get("notes", {}),
        )

    def _obstacle(self, record: Record, changes: Changes, is_finished: bool = False) -> str | None:
        """Returns the change that forbids continuing the run in `record`, or None. Lesser changes get a warning."""
        data = changes.rows or (f"{changes.files[0]} has changed" if changes.files else None)
        edits = ", ".join(changes.source + changes.values)[:300]
        if changes.settings or (data and record.get("error") != "input"):
            return changes.settings or data
        if edits and is_finished:  # the finished model would not match the edited code
            return f"task: its code has changed ({edits})"
        if data:
            terminal.warn(f"{data}. Bad input ended the run, so it goes on at the same position in the new data.")
        if edits:
            terminal.warn(f"The task's code has changed ({edits}). The run goes on with the new code.")
        # Compare the layers only if the task's code was edited, since a library upgrade may rename their classes.
        self._expected = {key: record[key] for key in (["frozen", "layers"] if edits else ["frozen"]) if key in record}
        return None

    def require_same_model(self, model: nn.Module) -> None:
        self._model_facts = self.identity.facts_of(model)
        for key, digest in self._expected.items():
            if self._model_facts.get(key) != digest:
                self._refuse(f"model: it has other {'layers' if key == 'layers' else 'frozen weights'} than before")

    def _refuse(self, change: str) -> NoReturn:
        afresh = f"delete {self.checkpoints}" if self.config.overwrite else "add overwrite=true"
        raise BadInput(
            f"{change}, so the run in {self.path} cannot go on. Restore it; or, for a new run, set another output or "
            f"{afresh}."
        )

    # What it records

    def begin(self, plan: Plan) -> None:
        """Records the run, and drops the metrics of steps that will be repeated. Call it after all checks pass."""
        start, old, history = self.start, self.record, self.history(warn=True)
        facts = self.identity.facts | self._model_facts
        deepspeed = self.path / "deepspeed.json"
        wrote_deepspeed = (self.path / "plan.json").exists() and self._stored_plan().deepspeed
        if plan.deepspeed and not wrote_deepspeed and deepspeed.exists():
            _refuse_to_write_over([deepspeed])
        if start.replaces:
            terminal.say(f"overwrite=true replaces the run in {self.path}: {start.replaces}.")
            self._clear()

        self.record = _new_record() | facts
        if start.resumes or (facts["identity"] == old.get("identity") and not self.config.overwrite):
            logged = max([old["logged"], *series(history, "step")])  # wandb already has the steps up to this one
            self.record |= {"wandb_id": old["wandb_id"], "logged": logged}
        if start.resumes and "contents" in old:  # a file that appeared after the first start is not an input
            inputs = {name: digest for name, digest in facts["contents"].items() if name in old["contents"]}
            self.record |= {"contents": inputs, "state": old.get("state", [])}
        self.note(notes=self.splits.task.notes(), ends=old.get("ends") if start.ends_here else None)
        self._has_begun = True
        if "identity" not in old:
            export.remove(self.path / "model")  # lists no files as exported, so an export deletes none of the user's

        kept = (line for line in history if start.resumes and line["step"] <= start.done)
        self._write("metrics.jsonl", "".join(json.dumps(line) + "\n" for line in kept))
        self._write("plan.json", json.dumps(secrets.mask(plan.to_dict()), indent=1))
        if plan.deepspeed:
            self._write(deepspeed.name, json.dumps(secrets.mask(plan.deepspeed), indent=1))
        elif wrote_deepspeed:
            deepspeed.unlink(missing_ok=True)
        stored = recipe.resolved(self.config) | {"overwrite": False}  # so that rerunning recipe.yaml resumes the run
        YAML().dump(stored, text := StringIO())
        self._write("recipe.yaml", text.getvalue())

    def _clear(self) -> None:
        """Deletes the stored run's checkpoints, wandb files, plot and export. `begin` writes over the rest."""
        with _writing(self.path):
            for path in [*checkpoint.stored(self.checkpoints), *self.checkpoints.glob("damaged-step-*")]:
                checkpoint.remove(path)
            for path in self.path.glob(f"wandb/*run-*-{self.record['wandb_id']}*"):
                rmtree(path)
            (self.path / "memory.png").unlink(missing_ok=True)
            export.remove(self.path / "model")

    def note(self, **facts: Any) -> None:
        self.record |= facts
        self._write("run.json", json.dumps(self.record, indent=1))

    def note_state(self) -> None:
        """Records which values and files the task changes as it runs, so that a resume does not take them for edits."""
        self.note(state=sorted({*self.record.get("state", ()), *self.identity.changed_by_run()}))

    def _note_end(self, _: object, error: BaseException | None, __: object) -> None:
        if self._has_begun:
            with suppress(TrainerError):  # a failure to write run.json must not hide the run's own error
                self.note_state()
                if isinstance(error, Exception) and not isinstance(error, Stopped):
                    in_data = getattr(error, "status", None) == BadInput.status or "in_data" in vars(error)
                    self.note(error="input" if in_data else "other")

    def log(self, metrics: dict[str, Any]) -> None:
        # JSON has no infinity or NaN, so write null. A skipped fp16 step has such a gradient norm.
        line = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
        with _writing(self.path / "metrics.jsonl") as path, path.open("a") as file:
            file.write(json.dumps(line) + "\n")

    def history(self, warn: bool = False) -> list[dict[str, Any]]:
        """Returns the parsed lines of metrics.jsonl, without garbled ones or a last one that a kill cut short."""
        path = self.path / "metrics.jsonl"
        lines = [_parse(line) for line in path.read_bytes().split(b"\n")[:-1] if line] if path.exists() else []
        if warn and (garbled := lines.count(None)):
            terminal.warn(f"{path}: {terminal.counted(garbled, 'lines')} cannot be read, and will be left out.")
        return [line for line in lines if line]

    def result(self) -> Result:
        metrics = {key: value for line in self.history() for key, value in line.items()}
        return Result(self.record["finished"], metrics, self.path, self._stored_plan())

    def _stored_plan(self) -> Plan:
        return Plan.from_dict(json.loads((self.path / "plan.json").read_text()))

    def _write(self, name: str, text: str) -> None:
        draft = self.path / f"{name}.partial"
        with _writing(self.path / name) as path:
            try:
                draft.write_text(text, encoding="utf-8")
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)


def read_record(run: Path, key: str) -> Record:
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((run / "run.json").read_text())
        if record["format"] <= FORMAT and "identity" in record:
            return record
    raise BadInput(f"{key}: {run / 'run.json'} is missing, damaged, another program's, or from a newer release.")


def series(history: list[dict[str, Any]], key: str) -> dict[int, float]:
    """Returns {step: value} for one metric. A non-finite value, which is stored as null, comes back as infinity."""
    return {line["step"]: math.inf if line[key] is None else line[key] for line in history if key in line}


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with ExitStack() as cleanup:
        try:
            is_new = not folder.exists()
            folder.mkdir(parents=True, exist_ok=True)
            fcntl.flock(cleanup.enter_context((folder / ".lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(f"output: {folder} is in use by another run. Wait for it, or set another output.") from None
        except OSError as error:
            raise BadInput(f"output: {folder} cannot be used as a folder: {error.strerror}.") from None
        try:
            yield
        finally:
            if not (folder / "run.json").exists():  # the run was refused: leave nothing behind
                (folder / ".lock").unlink()
                if is_new and not any(folder.iterdir()):
                    folder.rmdir()


@contextmanager
def _writing(path: Path) -> Iterator[Path]:
    try:
        yield path
    except OSError as error:
        raise TrainerError(
            f"{path} could not be written: {error.strerror}. "
            "If the disk is full, free some space, then run the same command again."
        ) from None


def _find_origin(named: Path, output: Path) -> tuple[Path, Path]:
    """Returns the run folder and the checkpoint that `resume_from` names, after checking that it is usable."""
    run = named.parents[1] if named.parent.name == "checkpoints" and named.name.startswith("step-") else named
    if run.resolve() == output.resolve():
        raise BadInput(f"resume_from starts a new run, so output must be another folder than {run}.")
    if not (kept := checkpoint.stored(run / "checkpoints")):
        raise BadInput(f"resume_from: {run} has no checkpoint. Name a run's output, or its checkpoints/step-N.")
    path = kept[0] if named == run else named
    names = ", ".join(each.name for each in kept)
    if path not in kept:
        raise BadInput(f"resume_from: {run} has not kept {path.name}. It has {names}; train.keep says how many.")
    if damage := checkpoint.damage_of(path):
        raise BadInput(f"resume_from: {path} is damaged ({damage}). Name another of {names} in {path.parent}.")
    return run, path


def _refuse_to_write_over(files: Iterable[Path]) -> None:
    if file := min(files, default=None):
        raise BadInput(f"output: the run would write over {file}, which is not its own. Move it, or change output.")


def _new_record() -> Record:
    return {"format": FORMAT, "wandb_id": token_hex(4), "logged": 0, "finished": None}


def _parse(text: bytes) -> dict[str, Any] | None:
    with suppress(ValueError):
        line = json.loads(text)
        if isinstance(line, dict) and isinstance(line.get("step"), int):
            return line
    return None
