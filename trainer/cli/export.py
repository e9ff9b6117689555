"""The command `export`: a model from any kept checkpoint of a run."""

import argparse
import fcntl
import json
import shutil
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import Any

from trainer import recipe
from trainer.config import Config
from trainer.core import terminal
from trainer.core.errors import BadInput, TrainerError, first_line
from trainer.tasks.built_in import BUILT_IN, MISSING_TASKS, Options, module_for, trusts_remote_code


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("lean-trainer export", description=__doc__, allow_abbrev=False)
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument("out", type=Path, metavar="OUT", help="a new or empty folder")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="for a task or data that moved")
    parser.add_argument("--step", type=int, metavar="N", help="default: the step that the run exported, or its newest")
    parser.add_argument("--merge", action="store_true", help="fold a LoRA adapter into its base model")
    options = parser.parse_intermixed_args(arguments)
    run, out = options.run.expanduser().resolve(), options.out.expanduser().resolve()
    record = _read_record(run)
    step, source = _find_step(run, record, options.step, rebuild=bool(options.overrides))
    if options.overrides and source == run / "model":
        terminal.warn(f"{' '.join(options.overrides)} is not used: step {step} has no checkpoint, and is copied.")
    if out.is_relative_to(run / "model") or out.is_relative_to(run / "checkpoints"):
        raise BadInput(f"{out} is the run's to write in. Name another folder.")

    with _filling(out) as draft:
        if source != run / "model":
            _from_checkpoint(run, record, recipe.load(run / "recipe.yaml", options.overrides), source, draft)
            source = draft
        if options.merge and (module := module_for("merge", source)):
            adapter = draft.rename(draft.with_name("adapter")) if source == draft else source
            module.merge(adapter, draft, Options(trust_remote_code=trusts_remote_code(run)))
        elif options.merge and (source / "adapter_config.json").exists():
            raise BadInput(
                f"--merge: no built-in task can merge this adapter.{MISSING_TASKS} Export it alone, and use peft."
            )
        else:
            if options.merge:
                terminal.warn("--merge is not used: the run trained no adapter.")
            if source != draft:
                shutil.copytree(source, draft)
    terminal.say(f"The model of step {step} is in {options.out}.")
    return 0


def _read_record(run: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        if "identity" in (record := json.loads((run / "run.json").read_text())):
            return record
    raise BadInput(f"{run} is not a run folder: it has no run.json that can be read. Name a run's `output`.")


def _find_step(run: Path, record: dict[str, Any], step: int | None, rebuild: bool) -> tuple[int, Path]:
    """The step to export, and its folder: the run's export or a checkpoint. `rebuild` prefers the checkpoint."""
    from trainer.core import checkpoint

    kept = {checkpoint.step_of(path): path for path in checkpoint.stored(run / "checkpoints")}
    exported = record["finished"] and record.get("exported", record["finished"])
    if exported and any(run.glob("model/*")) and not (rebuild and exported in kept):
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


def _from_checkpoint(run: Path, record: dict[str, Any], config: Config, checkpoint: Path, folder: Path) -> None:
    from trainer.core.precision import DTYPES
    from trainer.core.torch_utils import seed_everything
    from trainer.runs.export import export_checkpoint, export_tensors
    from trainer.tasks.loading import Splits, load_task

    dtype = DTYPES[json.loads((run / "plan.json").read_text())["precision"]]
    if config.task is None:
        terminal.warn(
            "A program handed this run its task, so the export is a model.safetensors with each tensor under its "
            f"first name. For the task's own export, add task=FILE.py:{record['identity']['task']}."
        )
        return export_tensors(checkpoint, dtype, folder)
    with chdir(_started_in(run, config)):
        seed_everything(config.train.seed)
        splits = Splits(load_task(config), config.train.seed)
        splits.task.recall(record.get("notes", {}))
        # A built-in task has stored what it learnt from its data. Any other must read the data first, as in the run.
        if not (config.task in BUILT_IN and record.get("notes")):
            _read_data(splits, record)
        seed_everything(config.train.seed)
        return export_checkpoint(splits.task, checkpoint, dtype, folder)


def _read_data(splits: Any, record: dict[str, Any]) -> None:
    learnt = "what the task takes from it, such as class names or stop tokens"
    try:
        rows = splits.fingerprints["data.train"]
        if "source" in record and rows != record["identity"]["data.train"]:  # older records have other digests
            terminal.warn(f"data.train holds other rows than in the run. Check {learnt}.")
    except (BadInput, OSError) as error:
        terminal.warn(f"{first_line(error)}\nThe export may lack {learnt}. If the data moved, add data.train=PATH.")


def _started_in(run: Path, config: Config) -> Path:
    """The directory that the run started in, worked out from a relative `output`. A task may read files there."""
    output = Path(config.output).parts
    return run.parents[len(output) - 1] if output and run.parts[1:][-len(output) :] == output else Path.cwd()


@contextmanager
def _filling(out: Path) -> Iterator[Path]:
    """Yields a path for the caller to create and fill. If that succeeds, its files are moved into `out`."""
    made, scratch = not out.exists(), out / ".unfinished"  # an export that was killed leaves it behind
    try:
        if others := [] if made else sorted(set(out.iterdir()) - {scratch}) if out.is_dir() else [out]:
            held = f"holds {others[0].name}" if out.is_dir() else "is a file"
            raise BadInput(f"{out} {held}, and an export overwrites nothing. Name a new or empty folder.")
        scratch.mkdir(parents=True, exist_ok=True)
        with (scratch / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                shutil.rmtree(scratch / "work", ignore_errors=True)
                yield scratch / "work/model"
                for path in (scratch / "work/model").iterdir():
                    path.rename(out / path.name)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    except BlockingIOError:
        raise BadInput(f"Another export is writing {out}. Wait for it, or name another folder.") from None
    except OSError as error:
        raise TrainerError(f"{out} could not be written: {first_line(error)}.") from None
    finally:
        if made:
            with suppress(OSError):
                out.rmdir()  # if it is still empty
