"""The command `predict`: an exported model's answer to each input."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path

from trainer.core import terminal
from trainer.core.errors import BadInput, nearest
from trainer.tasks.built_in import BUILT_IN, MISSING_TASKS, Options, module_for, trusts_remote_code
from trainer.utils import files

FLAGS = ("--max-tokens", "--json", "--trust-remote-code", "--help", "-h")


def main(arguments: list[str]) -> int:
    usage = "%(prog)s RUN INPUT... [options]"
    parser = argparse.ArgumentParser("lean-trainer predict", usage, __doc__, allow_abbrev=False)
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder, or an exported one")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="prompts or image files, as typed")
    parser.add_argument("--max-tokens", type=int, default=Options.max_tokens, metavar="N", help="of an answer")
    parser.add_argument("--json", action="store_true", help='print {"answers": [...]} and nothing else')
    parser.add_argument("--trust-remote-code", action="store_true", help="allow a model's own code, as its run did")
    options = parser.parse_args(_options_first(arguments))
    if options.max_tokens < 1:
        parser.error("--max-tokens is 1 or more")

    run = options.run.expanduser()
    folder = run / "model" if (run / "run.json").exists() else run
    if not run.is_dir():
        raise BadInput(f"{run} is not a folder. Name a run's `output`, or a folder that `export` wrote.")
    if not folder.is_dir():
        raise BadInput(f"The run in {run} has no model yet. The command export makes one of a checkpoint.")
    if not (module := module_for("predict", folder)):
        raise BadInput(
            f"predict runs the models of the built-in tasks ({', '.join(BUILT_IN)}), and {folder} holds none, "
            f"or lacks its tokenizer.{MISSING_TASKS} Load the export of another task in your own code."
        )
    task = files.read_json(run / "run.json").get("identity", {}).get("task") if folder != run else None
    if task and task not in [built_in.place.rpartition(":")[2] for built_in in BUILT_IN.values()]:
        terminal.warn(f"The run's task is {task}. predict runs the exported model as the built-in task would.")
    import torch

    trusted = options.trust_remote_code or trusts_remote_code(run)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    answers = module.predict(folder, options.inputs, Options(device, trusted, options.max_tokens))
    if options.json:
        with redirect_stdout(sys.stderr):
            answers = list(answers)
        print(json.dumps({"answers": answers}))
    else:
        for answer in answers:
            terminal.say(answer)
    return 0


def _options_first(arguments: list[str]) -> list[str]:
    """argparse would refuse an input that starts with a dash, unless it follows `--`."""
    options: list[str] = []
    rest: list[str] = []
    words = iter(arguments)
    for word in words:
        if word == "--":
            rest += words
        elif word.partition("=")[0] in FLAGS:
            options += [word, *islice(words, word == "--max-tokens")]
        else:
            if word.startswith("--") and (hint := nearest(word, FLAGS)):
                terminal.warn(f"{word} is taken as an input.{hint}")
            rest.append(word)
    return [*options, "--", *rest]
