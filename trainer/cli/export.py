"""The command `export`, which writes a model from any kept checkpoint, and finding a run's model for `predict`."""

import argparse
import fcntl
import json
import shutil
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import Any

from trainer import recipe
from trainer.core import terminal
from trainer.core.errors import BadInput, TrainerError, first_line
from trainer.tasks.built_in import BUILT_IN, Options
from trainer.utils import files


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("lean-trainer export", allow_abbrev=False)
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument("out", type=Path, metavar="OUT", help="a new or empty folder")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="for a task or data that moved")
    parser.add_argument("--step", type=int, metavar="N", help="default: the step that the run exported, or its newest")
    parser.add_argument("--merge", action="store_true", help="fold a LoRA adapter into its base model")
    options = parser.parse_intermixed_args(arguments)
    run, out = options.run.expanduser().resolve(), options.out.expanduser().resolve()
    step, source = _find_step(run, options.step, prefers_checkpoint=bool(options.overrides))
    if out.is_relative_to(run / "model") or out.is_relative_to(run / "checkpoints"):
        raise BadInput(f"{out} is the run's to write in. Name another folder.")

    with _scratch_in(out) as scratch:
        if source != run / "model":
            _from_checkpoint(run, source, options.overrides, scratch / "model")
            source = scratch / "model"
        elif options.overrides:
            terminal.warn(f"{' '.join(options.overrides)} is not used: step {step} has no checkpoint, and is copied.")
        if options.merge:
            source = _merged(source, scratch / "merged", trusts_remote_code(run))
        if source == run / "model":
            source = shutil.copytree(source, scratch / "model")
        for path in source.iterdir():
            path.rename(out / path.name)
    terminal.say(f"The model of step {step} is in {options.out}.")
    return 0


def model_in(run: Path) -> Path:
    """Returns the model folder that `predict` loads. `run` is a run folder, or an export itself."""
    if not run.is_dir():
        raise BadInput(f"{run} is not a folder. Name a run's `output`, or a folder that `export` wrote.")
    if not (run / "run.json").exists():
        return run
    if not (run / "model").is_dir():
        raise BadInput(f"The run in {run} has no model yet. The command export makes one of a checkpoint.")
    task = _read_record(run)["identity"]["task"]
    if not any(built_in.place.endswith(f":{task}") for built_in in BUILT_IN.values()):
        terminal.warn(f"The run's task is {task}. predict knows only the built-in tasks' models and preprocessing.")
    return run / "model"


def trusts_remote_code(run: Path) -> bool:
    stored = run / "recipe.yaml"
    return stored.exists() and files.read_yaml(stored).get("model", {}).get("trust_remote_code") is True


def _read_record(run: Path) -> dict[str, Any]:
    from trainer.runs.folder import read_record

    if not (run / "run.json").exists():
        raise BadInput(f"{run} is not a run folder: it has no run.json. Name a run's `output`.")
    return read_record(run, "RUN")


def _find_step(run: Path, step: int | None, prefers_checkpoint: bool) -> tuple[int, Path]:
    """Returns the step to export, and the folder that holds it: the run's own export or a checkpoint."""
    record = _read_record(run)
    from trainer.core import checkpoint

    kept = {checkpoint.step_of(path): path for path in checkpoint.stored(run / "checkpoints")}
    exported = record["finished"] and record.get("exported", record["finished"])
    if exported and any(run.glob("model/*")) and not (prefers_checkpoint and exported in kept):
        kept[exported] = run / "model"
    if not kept:
        raise BadInput(f"The run in {run} has no checkpoint and no model yet.")
    if step is None:
        step = exported if exported in kept else max(kept)
    steps = ", ".join(map(str, sorted(kept)))
    if step not in kept:
        raise BadInput(f"--step: the run has not kept step {step}. It has {steps}; train.keep says how many it keeps.")
    if kept[step].name != "model" and (damage := checkpoint.damage_of(kept[step])):
        raise BadInput(f"{kept[step]} is damaged ({damage}). With --step, name another of {steps}.")
    return step, kept[step]


def _from_checkpoint(run: Path, checkpoint: Path, overrides: list[str], folder: Path) -> None:
    from trainer.core.precision import DTYPES
    from trainer.core.torch_utils import seed_everything
    from trainer.runs.export import export_checkpoint, export_tensors
    from trainer.tasks.loading import Splits, load_task

    record, config = _read_record(run), recipe.load(run / "recipe.yaml", overrides)
    dtype = DTYPES[json.loads((run / "plan.json").read_text())["precision"]]
    if config.task is None:
        terminal.warn(
            "A program handed this run its task, so the export is a model.safetensors with each tensor under its "
            f"first name. For the task's own export, add task=FILE.py:{record['identity']['task']}."
        )
        return export_tensors(checkpoint, dtype, folder)
    with chdir(_started_in(run, config.output)):
        seed_everything(config.train.seed)
        splits = Splits(load_task(config), config.train.seed)
        splits.task.recall(record.get("notes", {}))
        # A built-in task saved what it needs from the data, such as class names, in run.json. Others reread the data.
        if not (config.task in BUILT_IN and record.get("notes")):
            _read_data(splits, record)
        seed_everything(config.train.seed)
        return export_checkpoint(splits.task, checkpoint, dtype, folder)


def _read_data(splits: Any, record: dict[str, Any]) -> None:
    learnt = "what the task takes from it, such as class names or stop tokens"
    try:
        rows = splits.fingerprints["data.train"]
        if "source" in record and rows != record["identity"]["data.train"]:  # older runs' hashes never match
            terminal.warn(f"data.train holds other rows than in the run. Check {learnt}.")
    except (BadInput, OSError) as error:
        terminal.warn(f"{first_line(error)}\nThe export may lack {learnt}. If the data moved, add data.train=PATH.")


def _started_in(run: Path, output: str) -> Path:
    """Infers the run's working directory from a relative `output`, since a task may open files by relative path."""
    return next((parent for parent in run.parents if run.relative_to(parent) == Path(output)), Path.cwd())


def _merged(model: Path, folder: Path, trust_remote_code: bool) -> Path:
    """Merges a LoRA adapter into its base model in `folder`, and returns that. Without an adapter, returns `model`."""
    if not (model / "adapter_config.json").exists():
        terminal.warn("--merge is not used: the run trained no adapter.")
        return model
    from trainer.tasks.causal_lm.export import is_adapter, merge

    if not is_adapter(model):
        raise BadInput("--merge takes only a language model's adapter. Export this one alone, and use peft.")
    merge(model, folder, Options(trust_remote_code=trust_remote_code))
    return folder


@contextmanager
def _scratch_in(out: Path) -> Iterator[Path]:
    """Yields a locked scratch folder inside `out`, so that the finished files only have to be renamed."""
    is_new, scratch = not out.exists(), out / ".unfinished"  # a killed export may have left this folder behind
    others = [out] if out.is_file() else sorted(set(out.glob("*")) - {scratch})
    if others:
        raise BadInput(f"{others[0]} exists, and an export overwrites nothing. Name a new or empty folder.")
    try:
        scratch.mkdir(parents=True, exist_ok=True)
        with (scratch / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                shutil.rmtree(scratch / "work", ignore_errors=True)
                yield scratch / "work"
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    except BlockingIOError:
        raise BadInput(f"Another export is writing {out}. Wait for it, or name another folder.") from None
    except OSError as error:
        raise TrainerError(f"{out} could not be written: {first_line(error)}.") from None
    finally:
        if is_new:
            with suppress(OSError):
                out.rmdir()  # fails, and so keeps the folder, if the export wrote anything
