"""The search: over every layout and setting that the recipe leaves open, the fastest plan that fits."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, product
from typing import Any

import torch

from trainer.config import Config, PlanConfig
from trainer.core.config import GIB, Precision, Settings
from trainer.core.errors import BadInput
from trainer.core.precision import DTYPES
from trainer.engines.any_optimizer import traits
from trainer.planner import memory, speed
from trainer.planner.layouts import LAYOUTS, allowed_layouts, layout_of
from trainer.planner.plan import Plan
from trainer.planner.profile import Profile
from trainer.planner.speed import StepTime
from trainer.planner.terms import AccelerateTerms, Terms
from trainer.planner.trace import Cost
from trainer.planner.zero_terms import ZeroTerms
from trainer.runtime import cards
from trainer.runtime.cards import Card
from trainer.runtime.limits import Machine
from trainer.runtime.reports import OOM_RETRIES

WORTHWHILE = 1.025  # twice the micro-batch must be this much faster to be worth its memory
SIMPLER = 1.02  # prefer fp32 weights, and the simplest layout, unless the other is at least 2% faster
LEANER = 0.85  # after running out of memory, the next plan may use this fraction of the failed plan's bytes


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    load: float  # peak GPU bytes, not counting the CUDA context and the input data
    excess: float  # the bytes by which the GPU is too full

    @property
    def fits(self) -> bool:
        return self.plan.in_memory and self.excess <= 0


@dataclass(frozen=True)
class Workload:
    """The rows that plans are timed on. Memory is always planned for the largest row instead."""

    row: Any  # a typical one
    row_size: int
    step_size: float  # one GPU's mean rows or tokens in a step


class Planner:
    def __init__(self, config: Config, profile: Profile, machine: Machine, failed: Sequence[Settings] = ()) -> None:
        """`failed` are the settings under which this run's earlier attempts ran out of memory."""
        self.config, self.profile, self.machine = config, profile, machine
        requested, self.optimizer = config.plan, traits(config.train)
        if config.deepspeed:
            from trainer.planner.deepspeed_json import fix_plan_keys

            requested = fix_plan_keys(requested, config.deepspeed, machine.card.precision)
        self.requested, self.precision = requested, _precision(requested, machine.card)
        # The recipe's `plan` keys are checked again, now that the precision is known.
        self.layouts = allowed_layouts(PlanConfig.parse(requested.model_dump() | {"precision": self.precision}, "plan"))
        self.rows = math.ceil(config.train.batch_size / machine.count)  # one GPU's rows of a step
        self.largest = self.rows * profile.row_size  # the micro-batch that holds all of them
        self.smallest = requested.micro_batch or (self.largest if profile.task.rows_interact else profile.row_size)
        self.workload = Workload(profile.row, profile.row_size, self.largest)
        # A CPU's timings vary from run to run, so there the fixed speeds of configs/cpu.yaml rank the plans.
        card, dtype = machine.card, DTYPES[self.precision]
        is_timed = card.is_gpu and card.timed
        self.speeds = cards.timed_speeds(card, dtype, 1) if is_timed else cards.stated_speeds(card, dtype)
        # A user who sets plan.offload, even to `none`, has said where the optimizer's state lies.
        state_is_free = requested.paged_share is None and requested.offload is None
        self.may_page = card.is_gpu and self.optimizer.pages and state_is_free
        self.after_failure, self.ceiling, self.failed_load = bool(failed), math.inf, math.inf
        if failed:
            self.failed_load = self.assess(failed[-1]).load
            self.ceiling = LEANER * self.failed_load if len(failed) < OOM_RETRIES else 0

    @property
    def has_fp32_adamw(self) -> bool:
        return self.optimizer.pages and self.optimizer.moments == torch.float32

    def best(self) -> Candidate:
        """The fastest that fits, or else the nearest miss."""
        options = self.options()
        risky = [option for option in options if self.terms(option).is_last_resort()]
        safe = [option for option in options if option not in risky]
        return self.fastest(safe) or self.fastest(risky) or self._leanest() or self.nearest(options)

    def fastest(self, options: list[Settings]) -> Candidate | None:
        """Tracing is slow, so it skips settings that overflow even with no activations, or that cannot be faster."""
        best: Candidate | None = None

        def could_win(plan: Plan) -> bool:
            return best is None or self._rank(plan) < self._rank(best.plan)

        # Activation checkpointing and activation offload each add time, so plans without them are tried first.
        for recomputes, offloads in (False, False), (True, False), (True, True):
            alike = [o for o in options if (o.checkpointing, o.offload_activations) == (recomputes, offloads)]
            hopeful = [self.fit(option, traced=False) for option in alike]
            plans = [found.plan for found in hopeful if found.fits and self.usable(found.plan)]
            if best:
                without = [replace(plan, checkpointing=offloads, offload_activations=False) for plan in plans]
                plans = list(compress(plans, (any(map(could_win, self._grown(plan))) for plan in without)))
            # A larger micro-batch pages at least as much as the smallest, which gives a lower bound on its time.
            bounds = [bound for found in map(self.fit, plans) if found.fits for bound in self._grown(found.plan)]
            for bound in sorted(bounds, key=self._rank):
                if could_win(bound) and (found := self.fit(bound)).fits and could_win(found.plan):
                    best = found
        return best

    def nearest(self, options: list[Settings]) -> Candidate:
        """The plan that comes closest to fitting. It prefers one that the GPUs hold, since RAM is easier to add."""
        plain = [option for option in options if option.offload_activations == options[0].offload_activations]
        untraced = sorted((self.fit(option, traced=False) for option in plain), key=_shortfall)
        near = [found.plan for found in untraced[:8]]
        if len(plain) < len(options):
            near += [replace(plan, offload_activations=True) for plan in near if plan.checkpointing]
        return min(map(self.fit, near), key=_shortfall)

    def simplest_fits(self) -> bool:
        """Whether the first option fits, which most small runs can tell without a search."""
        first = self.options()[0]
        return self.fit(first, traced=False).plan.fits and self.fit(first).plan.fits

    def anything_fits(self) -> bool:
        """Whether any plan fits the memory and the disk. Only the leanest are traced, which is enough to tell."""
        hopeful = [o for o in self.options() if self.fit(o, traced=False).plan.fits]
        recomputing = [o for o in hopeful if o.checkpointing] or hopeful
        lean = [o for o in recomputing if o.half_weights and self.usable(o)] or recomputing
        return any(self.fit(option).plan.fits for option in sorted(lean, key=lambda o: not o.offload_activations))

    def options(self) -> list[Settings]:
        """The settings that the recipe allows and that can train this model."""
        allowed = list(self._allowed())
        if possible := [option for option in allowed if not self._obstacle(option)]:
            return possible
        raise BadInput(str(self._obstacle(allowed[0])))

    def _obstacle(self, settings: Settings) -> str | None:
        if settings.compile and self.profile.takes_gradients(settings):
            return "Compiled blocks cannot serve a loss that calls torch.autograd itself. Set plan.compile=false."
        return self.terms(settings).obstacle()

    def _allowed(self) -> Iterator[Settings]:
        """Every combination that the recipe leaves open, with the smallest micro-batch. `fit` decides the paging."""
        requested, card = self.requested, self.machine.card
        halves = [False] if self.precision == "fp32" else _open(requested.half_weights, [False, True])
        recompute = _open(requested.checkpointing, [False, True] if self.profile.blocks else [False])
        offloads = _open(requested.offload_activations, [False, True] if card.is_gpu else [False])
        if requested.offload_activations:
            recompute = [True]
        pins = _open(requested.pin_memory, [True, False] if card.is_gpu else [False])
        pays = card.compile_speedup > WORTHWHILE and bool(self.profile.blocks and cards.find_compiler())
        for layout, half, checkpointing, offload, pin in product(self.layouts, halves, recompute, offloads, pins):
            if (half or layout.takes_fp32_weights or self.precision == "fp32") and (checkpointing or not offload):
                yield Settings(
                    engine=layout.engine,
                    zero_stage=layout.zero_stage,
                    offload=layout.offload,
                    pin_memory=pin,
                    precision=self.precision,
                    checkpointing=checkpointing,
                    micro_batch=self.smallest,
                    compile=pays and layout.zero_stage < 3 if requested.compile is None else requested.compile,
                    half_weights=half,
                    paged_share=requested.paged_share or 0.0,
                    offload_activations=offload,
                )

    def terms(self, settings: Settings) -> Terms:
        kind = ZeroTerms if settings.zero_stage else AccelerateTerms
        return kind(settings, self.config, self.profile, self.machine, self.optimizer)

    def fit(self, settings: Settings, traced: bool = True) -> Candidate:
        """Assesses `settings` with the least paging of the optimizer's state that fits the GPU, in whole percent."""
        if not self.may_page or not layout_of(settings).pages:
            return self.assess(settings, traced)
        resident = self.assess(replace(settings, paged_share=0.0), traced)
        if resident.excess <= 0:
            return resident
        state, staging = self.terms(settings).pageable_bytes()
        share = min(1.0, math.ceil(100 * (resident.excess + staging) / state) / 100)
        return self.assess(replace(settings, paged_share=share), traced) if share * state > staging else resident

    def assess(self, chosen: Settings, traced: bool = True) -> Candidate:
        profile, machine = self.profile, self.machine
        settings = Settings(**chosen.settings())
        trainable, terms = sum(profile.trainable), self.terms(settings)
        cost = profile.cost(settings) if traced else Cost()
        device, host, load = memory.predict(terms, cost, accumulates=settings.micro_batch < self.largest)
        disk = memory.predict_disk(terms)
        plan = Plan(
            **vars(settings),
            fits=not (device.short_gib or host.short_gib or disk.short_gib),
            card=machine.card.name,
            count=machine.count,
            parameters=trainable + sum(profile.frozen) + sum(profile.quantized),
            trainable=trainable,
            size_unit=profile.task.size_unit,
            device=device,
            host=host,
            disk=disk,
            deepspeed=terms.library_config,
        )
        return Candidate(plan, load, max(device.short_gib * (1 - device.margin) * GIB, load - self.ceiling))

    def step_time(self, settings: Settings) -> StepTime:
        """The predicted time of a step. One trace of the smallest micro-batch is scaled to all larger ones."""
        work = self.workload
        rows = max(1, int(min(self.smallest, work.step_size) // work.row_size))
        cost = self.profile.work(work.row, work.row_size, replace(settings, micro_batch=self.smallest), rows)
        whole_rows = max(settings.micro_batch, work.row_size)  # a row is never split
        terms = self.terms(replace(settings, micro_batch=whole_rows))
        return speed.predict(terms, self.speeds, cost, rows * work.row_size, work.step_size)

    def gain(self, before: Settings, after: Settings) -> float:
        return self.step_time(before).total / self.step_time(after).total

    def doubled(self, plan: Plan) -> Plan | None:
        """`plan` with twice the micro-batch, or None if that cannot grow."""
        if plan.micro_batch >= self.largest or self.requested.micro_batch or self.profile.method == "unknown":
            return None
        return replace(plan, micro_batch=min(2 * plan.micro_batch, self.largest))

    def _rank(self, plan: Plan) -> float:
        return self.step_time(plan).total * SIMPLER ** (plan.half_weights + (layout_of(plan) != LAYOUTS[0]))

    def _grown(self, plan: Plan) -> list[Plan]:
        """`plan` with its micro-batch doubled for as long as that pays. BatchNorm takes the largest that fits."""
        grown, batch_norm = [plan], self.profile.has_batch_norm
        while (doubled := self.doubled(grown[-1])) and (batch_norm or self.gain(grown[-1], doubled) >= WORTHWHILE):
            grown.append(doubled)
        return [next((each for each in grown[::-1] if self.fit(each).fits), plan)] if batch_norm else grown

    def usable(self, settings: Settings) -> bool:
        """False if the loss fails with these settings' 16-bit weights, and the recipe allows fp32 ones instead."""
        avoidable = not self.requested.half_weights and self.layouts[0].takes_fp32_weights
        return not avoidable or self.profile.works_with(settings)

    def _leanest(self) -> Candidate | None:
        """After an out-of-memory error, the plan with the least GPU memory. It is used if none saves the usual 15%."""
        if not self.after_failure:
            return None
        roomy = Planner(self.config, self.profile, self.machine)
        found = [planner.fit(option) for option in self.options() for planner in (self, roomy) if self.usable(option)]
        leaner = [each for each in found if each.plan.in_memory and each.load < self.failed_load]
        return min((replace(each, excess=0) for each in leaner), key=lambda each: each.load, default=None)


def _open(choice: Any, choices: list[bool]) -> list[bool]:
    return choices if choice is None else [choice]


def _shortfall(found: Candidate) -> tuple[float, float]:
    return found.plan.device.short_gib, found.plan.host.short_gib


def _precision(requested: PlanConfig, card: Card) -> Precision:
    if requested.precision == "bf16" and card.is_gpu and not card.has_bf16:
        raise BadInput(
            f"plan.precision is bf16, but a {card.name} has compute capability {card.capability}, and bf16 needs "
            "8.0: torch would emulate it, slowly. Set plan.precision=fp16, which trains with loss scaling."
        )
    return requested.precision or card.precision
