"""The Plan: the chosen settings and their predicted memory and time, and the table that shows them to the user."""

import io
import re
import shlex
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from trainer.core import terminal
from trainer.core.config import Settings
from trainer.planner.layouts import layout_of

BAR_WIDTH = 30
REMARKS = {
    "data.max_length": "the longest that fits",
    "plan.micro_batch": "the largest that fits; it changes the result, since rows interact",
}


@dataclass(frozen=True)
class Memory:
    """The predicted peak use of one resource: the fullest GPU, a machine's RAM or the disk."""

    name: str
    peak_gib: float
    limit_gib: float | None  # None if unknown, as for the disk when planning for another machine
    margin: float  # the fraction of the limit that is left free, to allow for prediction error
    phase: str
    parts: dict[str, float]

    @property
    def short_gib(self) -> float:
        """How many more GiB the limit would need for the peak and the margin to fit. 0 if they fit."""
        return 0.0 if self.limit_gib is None else max(0.0, self.peak_gib / (1 - self.margin) - self.limit_gib)


@dataclass(frozen=True, kw_only=True)
class Plan(Settings):
    fits: bool
    card: str
    count: int
    parameters: int
    trainable: int
    size_unit: str  # the unit of `micro_batch`, such as rows or tokens
    device: Memory
    host: Memory
    disk: Memory
    deepspeed: dict[str, Any] | None
    reasons: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    suggestions: list[list[str]] = field(default_factory=list)
    on_full_rows: bool = True  # the data was not read, so times assume full-length rows and `steps` is max_steps
    step_seconds: float | None = None
    tokens_per_second: float | None = None
    steps: int | None = None
    seconds: float | None = None
    peak_tokens_per_second: float | None = None  # the throughput at 100% MFU; None on a CPU

    @property
    def in_memory(self) -> bool:
        """Whether the plan fits in GPU memory and host RAM, ignoring the disk."""
        return not (self.device.short_gib or self.host.short_gib)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _repr_html_(self) -> str:
        """Renders the table for a notebook. If the plan does not fit it also says why, as a notebook gets no error."""
        notes = [f"warning: {warning}" for warning in self.warnings]
        if not self.fits:
            notes.append(refusal(self))
        console = Console(file=io.StringIO(), width=120, record=True, force_jupyter=False)
        for part in (*_parts(self), *map(terminal.plain, notes)):
            console.print(part)
        return console.export_html(code_format="<pre>{code}</pre>", inline_styles=True)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Plan":
        memories: dict[str, Any] = {name: Memory(**values[name]) for name in ("device", "host", "disk")}
        half = {"half_weights": values["zero_stage"] > 0 and values["precision"] != "fp32"}  # older plans lack this key
        return cls(**half | values | memories)


def show_plan(plan: Plan) -> None:
    for part in _parts(plan):
        terminal.console.print(part, soft_wrap=isinstance(part, Text))
    for warning in plan.warnings:
        terminal.warn(warning)


def _summary(plan: Plan) -> str:
    uses_host = plan.offload != "none" or plan.paged_share or plan.offload_activations
    phrases = [
        layout_of(plan).name,
        plan.precision,
        plan.half_weights and "half weights",
        plan.paged_share and f"{plan.paged_share:.0%} paged",
        uses_host and ("pinned" if plan.pin_memory else "unpinned"),
        plan.compile and "compiled",
        "activation checkpointing" if plan.checkpointing else "no activation checkpointing",
        plan.offload_activations and "activation offload",
        f"micro-batch {terminal.counted(plan.micro_batch, plan.size_unit)}",
    ]
    return ", ".join(str(phrase) for phrase in phrases if phrase)


def _parts(plan: Plan) -> Iterator[Text | Table]:
    verdict = Text("Fits", "bold green") if plan.fits else Text("Does not fit", "bold red")
    trained = f" ({plan.trainable:,} trained)" if plan.trainable < plan.parameters else ""
    yield verdict + terminal.plain(f": {plan.parameters:,} parameters{trained} on {plan.count} x {plan.card}")
    yield Text(_summary(plan) + "\n", "bold")
    rows = Table.grid(padding=(0, 2))
    for memory in (plan.device, plan.host, plan.disk):
        if memory.peak_gib or memory is plan.disk:
            rows.add_row(memory.name, _bar(memory))
            large = {name: gib for name, gib in memory.parts.items() if gib >= 0.005}
            parts = (f"{name} {gib:.2f}".replace(" ", "\N{NO-BREAK SPACE}") for name, gib in large.items())
            if large:
                rows.add_row("", Text(f"{memory.phase} phase: {', '.join(parts)}", "dim"))
    if plan.step_seconds and plan.tokens_per_second:
        speed = terminal.per_second(plan.tokens_per_second, plan.size_unit)
        full = ", on full rows" if plan.on_full_rows and plan.size_unit != "rows" else ""
        rows.add_row("time", Text(f"{_duration(plan.step_seconds)} a step, {speed} predicted{full}"))
    if plan.steps and plan.seconds:
        whole = f"{terminal.counted(plan.steps, 'steps')} in {_duration(plan.seconds)}"
        rows.add_row("", Text(f"{whole}, without loading, evaluation and saving", "dim"))
    yield rows
    yield from map(terminal.plain, ["", *(f"- {reason}" for reason in plan.reasons), ""])


def refusal(plan: Plan) -> str:
    lines = [
        f"The run does not fit: {memory.name} is short by {memory.short_gib:.2f} GiB. It needs "
        f"{memory.peak_gib:.2f} GiB and a margin of {memory.margin:.0%}, and has {memory.limit_gib:.2f}."
        for memory in (plan.device, plan.host, plan.disk)
        if memory.short_gib
    ]
    if plan.suggestions:
        lines.append("It fits with any of these:")
        for overrides in map(shlex.join, plan.suggestions):
            remarks = [remark for key, remark in REMARKS.items() if re.search(rf"{key}=\d", overrides)]
            lines.append("  # ".join([f"  {overrides}", *remarks]))
    else:
        lines.append("No override that was tried fits; it needs a larger machine.")
    return "\n".join([*lines, "To run it anyway, add plan.force=true."])


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.1f} minutes" if seconds < 3600 else f"{seconds / 3600:,.1f} hours"


def _bar(memory: Memory) -> Text:
    if not memory.limit_gib:
        return Text(f"{memory.peak_gib:.2f} GiB predicted")
    filled = min(BAR_WIDTH, round(BAR_WIDTH * memory.peak_gib / memory.limit_gib))
    return Text.assemble(
        ("█" * filled, "red" if memory.short_gib else "green"),
        ("░" * (BAR_WIDTH - filled), "dim"),
        f" {memory.peak_gib:.2f} of {memory.limit_gib:.2f} GiB predicted",
    )
