"""The command line. Each command is a function of its arguments, and returns the exit status."""

import argparse
import gc
import json
import os
import signal
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NoReturn

from trainer import recipe
from trainer.cli import export
from trainer.config import Config
from trainer.core import secrets, terminal
from trainer.core.errors import BadInput, DoesNotFit, Stopped, TrainerError, nearest
from trainer.runtime import libraries, reports
from trainer.tasks.built_in import BUILT_IN, Options, predictor_for, require_task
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
    # Huge pages make the first touch of new memory faster. torch reads this variable at its first allocation.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Turn off torch 2.13's JIT, which runs some matrix products through Triton and so needs a C compiler.
    os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # print "?" for unencodable characters
    libraries.quiet_libraries()
    libraries.turn_off_hub_code()
    try:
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
        sys.exit(secrets.scrub(traceback.format_exc()))  # mask secrets, since a traceback may quote a password
    sys.exit(status)


def _another_rank_prints(error: TrainerError) -> bool:
    """Whether to stay silent because another rank prints this error. Under torchrun or srun, all ranks may raise it."""
    local_rank = os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0"))
    dist = sys.modules.get("torch.distributed")
    has_joined = dist is not None and dist.is_initialized()  # once ranks have joined, an error may be this rank's alone
    return error.relayed or (isinstance(error, BadInput) and local_rank != "0" and not has_joined)


def _dispatch(arguments: list[str]) -> int:
    name = arguments[0] if arguments else ""
    commands = {"plan": _plan, "data": _data, "export": export.main, "predict": predict, "doctor": _doctor}
    try:
        if name in commands:
            libraries.quiet_model_libraries()
            return commands[name](arguments[1:])
        return _test(arguments[1:]) if name == "test" else _train(arguments)
    except ModuleNotFoundError as error:  # a fork may delete a task, an engine or a command
        if not (error.name or "").startswith("trainer."):
            raise
        raise BadInput(f"This command needs {error.name}, which this copy of lean-trainer does not have.") from None


def _train(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("lean-trainer", USAGE, allow_abbrev=False)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the `deepspeed` launcher adds it
    options = _parse_with_recipe(parser, arguments)
    config = recipe.load(options.recipe, options.overrides)
    if built_in := BUILT_IN.get(require_task(config)):
        built_in.data.parse(config.data).check_sources()
        libraries.quiet_model_libraries()
    gc.disable()  # garbage collection would take a quarter of the import time
    from trainer.cli import launcher
    from trainer.runtime import group, setup

    if not group.started_as_rank():
        return launcher.launch(config, [options.recipe, *options.overrides])
    launcher.end_with_launcher()
    setup.tune_process()
    from trainer.api import fit
    from trainer.tasks.loading import find_task

    if built_in:
        find_task(config)  # import the task now, so that gc.freeze covers it
    gc.freeze()  # imported objects live forever, so later collections can skip them
    gc.enable()
    fit(config)
    return 0


def _plan(arguments: list[str]) -> int:
    options = _parse_with_recipe(_parser("plan"), arguments)
    config = recipe.load(options.recipe, options.overrides)
    gc.disable()  # garbage collection would take a quarter of the planning time, and free little memory
    with redirect_stdout(sys.stderr):
        from trainer import api
        from trainer.planner.plan import refusal, show_plan

        plan = api.plan(config)
    if options.json:
        print(json.dumps(secrets.mask(plan.to_dict()), indent=1))
    else:
        show_plan(plan)
    if not plan.fits:
        raise DoesNotFit(refusal(plan))
    return 0


def _data(arguments: list[str]) -> int:
    from trainer.cli.data import show

    parser = _parser("data")
    parser.add_argument("--rows", type=int, metavar="N", help="how many rows to print (default 20)")
    parser.add_argument("--step", type=int, metavar="N", help="print the rows that step N trains on")
    options = _parse_with_recipe(parser, arguments)
    if (options.rows or 0) < 0 or (options.step is not None and options.step < 1):
        parser.error("--rows is 0 or more, and --step is 1 or more")
    return show(options.recipe, options.overrides, options.rows, options.json, options.step)


def predict(arguments: list[str]) -> int:
    # Unknown arguments are inputs, so that a prompt may start with a dash. There is no -h, as it would match "-hello".
    parser = _parser("predict", usage="%(prog)s RUN INPUT... [options]", add_help=False)
    parser.add_argument("--help", action="help", help="show this help message and exit")
    parser.add_argument(
        "--max-tokens", type=int, default=Options.max_tokens, metavar="N", help="the most tokens to generate"
    )
    parser.add_argument("--trust-remote-code", action="store_true", help="allow a model's own code, as its run did")
    end = arguments.index("--") if "--" in arguments else len(arguments)
    options, words = parser.parse_known_args(arguments[:end])
    for word in words:
        if word.startswith("--") and (hint := nearest(word, ["--json", "--max-tokens", "--trust-remote-code"])):
            terminal.warn(f"{word} is taken as an input.{hint}")
    words += arguments[end + 1 :]
    if len(words) < 2 or options.max_tokens < 1:
        parser.error("it takes a run or an export, and at least one input; --max-tokens is 1 or more")

    run = Path(words[0]).expanduser()
    folder = export.model_in(run)
    predictor = predictor_for(folder)
    if not predictor:
        raise BadInput(
            f"predict runs the models of the built-in tasks ({', '.join(BUILT_IN)}), and {folder} holds none, "
            "or lacks its tokenizer. Load the export of another task in your own code."
        )
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    trusted = options.trust_remote_code or export.trusts_remote_code(run)
    answers = predictor.predict(folder, words[1:], Options(device, trusted, options.max_tokens))
    if options.json:
        with redirect_stdout(sys.stderr):
            answers = list(answers)
        print(json.dumps({"answers": answers}))
    else:
        for answer in answers:
            terminal.say(answer)
    return 0


def _doctor(arguments: list[str]) -> int:
    parser = _parser("doctor")
    parser.add_argument("file", nargs="?", type=Path, metavar="DEEPSPEED.json", help="check it, not the machine")
    options = parser.parse_args(arguments)
    with redirect_stdout(sys.stderr):
        if options.file:
            from trainer.planner.deepspeed_json import check_file

            findings = check_file(options.file)
        else:
            from trainer.cli.doctor import check_machine

            findings = check_machine()
    if options.json:
        print(json.dumps({"findings": [vars(finding) for finding in findings]}, indent=1))
    else:
        _show_findings(findings)
    return BadInput.status if any(finding.level == "error" for finding in findings) else 0


def _show_findings(findings: list[Finding]) -> None:
    for finding in sorted(findings, key=lambda finding: list(STYLES).index(finding.level)):
        level = terminal.plain(f"{finding.level:8}", STYLES[finding.level])
        terminal.say(level + terminal.plain(f"{finding.key}: {finding.message}"))
        if finding.fix != Finding.fix:
            terminal.say(f"{'':8}Fix: {finding.fix}")
    if not findings:
        terminal.say("Nothing was found.")


def _test(arguments: list[str]) -> NoReturn:
    checkout = Path(__file__).parents[2]
    if not (checkout / "tests" / "conftest.py").exists():
        raise BadInput("The tests are not installed with the package. Run ./launch.sh test in a checkout.")
    os.chdir(checkout)
    os.execv(sys.executable, [sys.executable, "-m", "pytest", *(arguments or ["-n", "2", "--dist", "loadfile"])])


def _parser(command: str, **options: Any) -> argparse.ArgumentParser:
    """Makes a command's parser. It is not a subparser, since those cannot take key=value after an option."""
    parser = argparse.ArgumentParser(f"lean-trainer {command}", allow_abbrev=False, **options)
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    return parser


def _parse_with_recipe(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    parser.add_argument("recipe", metavar="RECIPE", help=f"a YAML file, or {', '.join(files.shipped('recipes'))}")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="sets a key of the recipe")
    options, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        raise BadInput("\n".join(_flag_hint(word.partition("=")[0]) for word in unknown if word.startswith("-")))
    return options


def _flag_hint(flag: str) -> str:
    """Returns the error for an unknown flag, such as --lr or --learning-rate, naming the recipe key to set instead."""
    name = flag.lstrip("-").replace("-", "_").lower()
    name = {"model": "model.name", "data": "data.train", "num_workers": "hardware.workers"}.get(name, name)
    keys = list(flatten(Config(output="any").model_dump(exclude={"model", "data"})))
    for task in BUILT_IN.values():
        keys += [f"model.{key}" for key in task.model.model_fields] + [f"data.{key}" for key in task.data.model_fields]
    message = f"{flag} is not an option of this command. A setting is written key=value, as in train.lr=1e-5."
    if key := next((key for key in keys if name in (key, key.rpartition(".")[2])), None):
        return f"{message} For this one, set {key}."
    if name in HF_NAMES:
        return f"{message} That name is HF Trainer's: here, set {HF_NAMES[name]}."
    return message + nearest(name, keys)
