"""Why a run ends before its last step: `train.patience`, the caller's `on_step`, or a signal."""

import math
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

from trainer.core.config import Train
from trainer.core.errors import BadInput, Stopped, nearest
from trainer.core.group import Group
from trainer.runtime import reports

OnStep = Callable[[dict[str, Any]], Any]


class Stopping:
    """Decides when to stop. All ranks call it together, and get the same answer."""

    def __init__(self, train: Train, group: Group, scores: dict[int, float], on_step: OnStep | None) -> None:
        self.train, self.group, self.on_step = train, group, on_step
        self.scores = dict(scores)  # train.monitor at each evaluated step, those before a resume too
        self._received = 0

    def note(self, metrics: dict[str, Any]) -> None:
        if "eval/loss" in metrics and self.train.monitor in metrics:
            self.scores[metrics["step"]] = metrics[self.train.monitor]

    def require_monitor(self, names: list[str]) -> None:
        if self.train.monitor not in names:
            raise BadInput(
                f"train.monitor is {self.train.monitor}, which the evaluation does not give."
                f"{nearest(self.train.monitor, names)} It gives {', '.join(names)}."
            )

    @property
    def best_step(self) -> int | None:
        finite = {step: score for step, score in self.scores.items() if math.isfinite(score)}
        best = min if self.train.monitor_mode == "min" else max
        return best(finite, key=finite.__getitem__, default=None)

    @property
    def step_to_export(self) -> int | None:
        """The best step under `train.export: best`. None means the last step."""
        return self.best_step if self.train.export == "best" else None

    @property
    def out_of_patience(self) -> bool:
        best = self.best_step or 0
        return sum(step > best for step in self.scores) >= (self.train.patience or math.inf)

    def should_finish(self, metrics: dict[str, Any]) -> bool:
        if "eval/loss" in metrics:
            self.require_monitor([name for name in metrics if not name.startswith(("memory/", "eval/initial_"))])
        self.note(metrics)
        on_step = self.on_step
        asked = on_step is not None and self.group.on_first_rank(lambda: bool(on_step(dict(metrics))))
        return asked or self.out_of_patience

    def end_step(self, save: Callable[[dict[str, Any], bool], None], metrics: dict[str, Any], finished: bool) -> None:
        """Saves a step that is the best so far. If a signal has reached any rank, it saves and interrupts the run."""
        self.note(metrics)
        received = 0 if finished else max(self.group.gather(self._received))
        if metrics["step"] == self.step_to_export or (received and self.train.save_every):
            save(metrics, finished)
        if received:
            saved = "It is saved: run the same command to go on." if self.train.save_every else "train.save_every is 0."
            raise Stopped(f"Stopped after step {metrics['step']}. {saved}", received)

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        def note(number: int, _: FrameType | None) -> None:
            # A second Ctrl-C stops at once. Under the launcher, it is the launcher that counts them.
            if self._received == number == signal.SIGINT and not reports.supervised():
                raise KeyboardInterrupt
            self._received = number

        with ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGTERM, signal.SIGINT):
                    undo.callback(signal.signal, number, signal.signal(number, note))
            yield
