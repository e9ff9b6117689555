"""python -m tests.simulated_gpu [--count 2] CARD COMMAND...: runs a command on a simulated GPU."""

import argparse
import os
import sys

from tests.simulated_gpu import build
from tests.simulated_gpu.cards import CARDS

parser = argparse.ArgumentParser(description="Runs a command on a simulated GPU, with the hub switched off.")
parser.add_argument("--count", type=int, default=1, help="of GPUs")
parser.add_argument("card", choices=CARDS)
parser.add_argument("command", nargs=argparse.REMAINDER)
arguments = parser.parse_args()
if not arguments.command:
    parser.error("name a command")
if reason := build.why_unavailable():
    sys.exit(reason)
os.execvpe(arguments.command[0], arguments.command, os.environ | build.environment(arguments.card, arguments.count))
