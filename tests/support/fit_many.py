"""A user's script: fits each recipe of a JSON list."""

import json
import sys
from pathlib import Path

import trainer

for recipe in json.loads(Path(sys.argv[-1]).read_text()):
    trainer.fit({"wandb": {"mode": "disabled"}, "hardware": {"card": "cpu"}} | recipe)
