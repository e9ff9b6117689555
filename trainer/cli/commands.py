"""The commands."""

import argparse
import gc
import json
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from trainer import recipe
from trainer.config import Config
from trainer.core import secrets, terminal
from trainer.core.errors import BadInput, DoesNotFit, Stopped, TrainerError, nearest
from trainer.runtime import libraries, reports
from trainer.tasks.built_in import BUILT_IN, require_task
from trainer.utils import files
from trainer.utils.schema import HF_NAMES, Finding, flatten

USAGE = """\
lean-trainer RECIPE [key=value ...]                 plan, train, evaluate, export; run again, it resumes
       lean-trainer plan RECIPE [key=value ...] [--json]   print the plan; needs no weights and no GPU
       lean-trainer data RECIPE [key=value ...] [--json]   print the first rows (--rows N), or a step's (--step N)
       lean-trainer export RUN OUT [--step N] [--merge]    a model from any kept checkpoint
       lean-trainer predict RUN INPUT...                   the model's answer to each prompt or image file
       lean-trainer doctor [DEEPSPEED.json] [--json]       check this machine, or that file
       lean-trainer test [pytest arguments]                run the tests of a checkout"""

STYLES = {"error": "bold red", "warning": "yellow", "note": "dim"}


def main() -> NoReturn:
    # Huge pages make fresh memory cheaper to touch. torch reads this at its first allocation.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # torch 2.13 would send some products to Triton, which needs a C compiler.
    os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # for a locale that lacks a character
    libraries.quiet_libraries()
    libraries.turn_off_hub_code()
    try:
        with _naming_deleted_parts():
            status = _dispatch(sys.argv[1:])
    except TrainerError as error:
        if reports.supervised():
            reports.exit_with(error)
        if not _another_rank_prints(error):
            terminal.fail(str(error))
        status = error.status
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
        if reports.supervised():
            reports.exit_with(Stopped(reports.STOPPED_AT_ONCE, signal.SIGINT))
    except Exception:
        if reports.supervised():
            reports.exit_with(TrainerError(f"rank {os.environ['RANK']} failed:\n{traceback.format_exc()}"))
        sys.exit(secrets.scrub(traceback.format_exc()))  # an error may quote a password
    sys.exit(status)


def _another_rank_prints(error: TrainerError) -> bool:
    """Under torchrun or srun, every rank finds the same mistake in the recipe. Only one on each machine prints it."""
    local_rank = os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0"))
    dist = sys.modules.get("torch.distributed")
    has_joined = dist is not None and dist.is_initialized()  # from then on, an error may be on one rank only
    return error.relayed or (isinstance(error, BadInput) and local_rank != "0" and not has_joined)


def _dispatch(arguments: list[str]) -> int:
    if arguments[:1] == ["test"]:
        return _test(arguments[1:])
    if arguments[:1] in (["plan"], ["data"], ["export"], ["predict"], ["doctor"]):
        libraries.quiet_model_libraries()
    if arguments[:1] in (["export"], ["predict"]):
        return import_module(f"trainer.cli.{arguments[0]}").main(arguments[1:])
    epilog = f"RECIPE is a YAML file, or one of: {', '.join(files.shipped('recipes'))}."
    parser = argparse.ArgumentParser("lean-trainer", USAGE, epilog=epilog, allow_abbrev=False)
    parser.add_argument("words", nargs="+", help=argparse.SUPPRESS)
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    parser.add_argument("--rows", type=int, metavar="N", help="how many rows `data` prints (default 20)")
    parser.add_argument("--step", type=int, metavar="N", help="`data` prints the rows that step N trains on")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the `deepspeed` launcher adds it
    options, unknown = parser.parse_known_intermixed_args(arguments)
    if flags := [word for word in unknown if word.startswith("--")]:
        raise BadInput("\n".join(map(_flag_hint, flags)))
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    command, *rest = options.words
    if options.rows is not None and (command != "data" or options.rows < 0):
        parser.error("--rows goes with the command data, and is 0 or more")
    if options.step is not None and (command != "data" or options.step < 1):
        parser.error("--step goes with the commands data and export, and is 1 or more")
    if command == "data" and rest:
        return import_module("trainer.cli.data").show(rest[0], rest[1:], options.rows, options.json, options.step)
    if command == "plan" and rest:
        return _plan(rest[0], rest[1:], options.json)
    if command == "doctor" and len(rest) <= 1:
        return _doctor(Path(rest[0]) if rest else None, options.json)
    if command in ("plan", "data", "doctor", "export", "predict") or options.json:
        parser.error("these arguments make none of the commands above")
    return _train(command, rest)


def _flag_hint(flag: str) -> str:
    """The error for another trainer's flag, such as --lr or --learning-rate=5e-6. It names our key."""
    flag = flag.partition("=")[0]
    name = flag.removeprefix("--").replace("-", "_").lower()
    keys = list(flatten(Config(output="any").model_dump(exclude={"model", "data"})))
    for task in BUILT_IN.values():
        keys += [f"model.{key}" for key in task.model.model_fields] + [f"data.{key}" for key in task.data.model_fields]
    short = {key.rpartition(".")[2]: key for key in reversed(keys)}
    short |= {"model": "model.name", "data": "data.train", "num_workers": "hardware.workers"}
    start = f"{flag} is not an option. A setting is written key=value, as in train.lr=1e-5."
    if name in keys or name in short:
        return f"{start} For this one, set {short.get(name, name)}."
    if name in HF_NAMES:
        return f"{start} That name is HF Trainer's: here, set {HF_NAMES[name]}."
    return start + nearest(name, keys)


def _train(name: str, overrides: list[str]) -> int:
    config = recipe.load(name, overrides)
    if built_in := BUILT_IN.get(require_task(config)):
        built_in.data.parse(config.data).check_sources()
        libraries.quiet_model_libraries()
    gc.disable()  # collections would take a quarter of the time that the imports take
    from trainer.cli import launcher
    from trainer.runtime import group, setup

    if not group.started_as_rank():
        return launcher.launch(config, [name, *overrides])
    launcher.end_with_launcher()
    setup.tune_process()
    from trainer.api import fit
    from trainer.tasks.loading import find_task

    if built_in:
        find_task(config)  # import the task now, so that gc.freeze covers it
    gc.freeze()  # what has been imported is never garbage
    gc.enable()
    fit(config)
    return 0


def _plan(name: str, overrides: list[str], as_json: bool) -> int:
    config = recipe.load(name, overrides)
    gc.disable()  # a plan is short and makes little garbage, but collections would take a quarter of its time
    with redirect_stdout(sys.stderr):
        from trainer import api
        from trainer.planner.plan import refusal, show_plan

        plan = api.plan(config)
    if as_json:
        print(json.dumps(secrets.mask(plan.to_dict()), indent=1))
    else:
        show_plan(plan)
    if not plan.fits:
        raise DoesNotFit(refusal(plan))
    return 0


def _doctor(path: Path | None, as_json: bool) -> int:
    with redirect_stdout(sys.stderr):
        if path:
            found = import_module("trainer.planner.deepspeed_check").check_file(path)
        else:
            found = import_module("trainer.cli.doctor").check_machine()
    if as_json:
        print(json.dumps({"findings": [vars(finding) for finding in found]}, indent=1))
    else:
        _show_findings(found)
    return BadInput.status if any(finding.level == "error" for finding in found) else 0


@contextmanager
def _naming_deleted_parts() -> Iterator[None]:
    """Turns a missing trainer module into a clear error, since a fork may delete a task, an engine or a command."""
    try:
        yield
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("trainer."):
            raise
        raise BadInput(f"This command needs {error.name}, which this copy of lean-trainer does not have.") from None


def _test(arguments: list[str]) -> NoReturn:
    checkout = Path(__file__).parents[2]
    if not (checkout / "tests" / "conftest.py").exists():
        raise BadInput("The tests are not installed with the package. Run ./launch.sh test in a checkout.")
    os.chdir(checkout)
    os.execv(sys.executable, [sys.executable, "-m", "pytest", *(arguments or ["-n", "2", "--dist", "loadfile"])])


def _show_findings(findings: list[Finding]) -> None:
    for finding in sorted(findings, key=lambda finding: list(STYLES).index(finding.level)):
        level = terminal.plain(f"{finding.level:8}", STYLES[finding.level])
        terminal.say(level + terminal.plain(f"{finding.key}: {finding.message}"))
        if finding.fix != Finding.fix:
            terminal.say(f"{'':8}Fix: {finding.fix}")
    if not findings:
        terminal.say("Nothing was found.")
