"""Searches every layout and setting that the recipe leaves on auto for the fastest plan that fits."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from trainer.config import Config, PlanConfig
from trainer.core.config import GIB, Settings
from trainer.core.errors import BadInput
from trainer.core.precision import DTYPES
from trainer.engines.any_optimizer import Traits, traits
from trainer.engines.base import find_obstacle
from trainer.planner import memory, speed
from trainer.planner.layouts import LAYOUTS, allowed_layouts, deepspeed_key, layout_of
from trainer.planner.plan import Plan
from trainer.planner.profile import UNKNOWN, Profile
from trainer.planner.trace import Cost
from trainer.runtime import cards
from trainer.runtime.limits import Machine
from trainer.runtime.reports import OOM_RETRIES

WORTHWHILE = 1.025  # doubling the micro-batch must give this speedup to be worth its memory
SIMPLER = 1.02  # half weights, or DeepSpeed, must be 2% faster to be chosen over the simpler option
LEANER = 0.85  # after running out of memory, the next plan may use this fraction of the failed plan's bytes
NO_ACTIVATIONS = Cost()  # gives a lower bound on a plan's memory, without tracing
UNPROVEN_OPTIMIZER = (
    "ZeRO is right only for an optimizer that works element by element. {} did so in a short trial, but is not known "
    "to, so it is sharded only if you set plan.zero_stage or plan.engine=deepspeed."
)


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    gpu_bytes: float  # at the peak, not counting the CUDA context and the input data
    excess: float  # GPU bytes above the limit, or above the stricter cap that follows an out-of-memory error

    @property
    def fits(self) -> bool:
        return self.plan.in_memory and self.excess <= 0


@dataclass(frozen=True)
class Workload:
    """The rows that plans are timed on. Memory is always planned for the largest row instead."""

    row: Any  # a typical row
    row_size: int
    step_size: float  # the mean number of rows or tokens that one GPU gets in a step


class Planner:
    def __init__(
        self,
        config: Config,
        profile: Profile,
        machine: Machine,
        failed: Sequence[Settings] = (),  # the settings under which this run's earlier attempts ran out of memory
        optimizer: Traits | None = None,  # to try a different optimizer from the recipe's
    ) -> None:
        self.config, self.profile, self.machine, self.failed = config, profile, machine, failed
        self.optimizer = optimizer or traits(config.train)
        requested, card = config.plan, machine.card
        if config.deepspeed:
            from trainer.planner.deepspeed_json import fix_plan_keys

            requested = fix_plan_keys(requested, config.deepspeed, card.precision)
        if requested.precision == "bf16" and card.is_gpu and not card.has_bf16:
            raise BadInput(
                f"plan.precision is bf16, but a {card.name} has compute capability {card.capability}, and bf16 needs "
                "8.0: torch would emulate it, slowly. Set plan.precision=fp16, which trains with loss scaling."
            )
        self.requested = requested
        self.precision = requested.precision or card.precision
        # Validate the recipe's `plan` keys again, since some are allowed only with certain precisions.
        self.layouts = allowed_layouts(PlanConfig.parse(requested.model_dump() | {"precision": self.precision}, "plan"))
        # Paging moves optimizer state to host RAM. A user who sets plan.offload, even to `none`, has chosen its place.
        state_is_free = requested.paged_share is None and requested.offload is None
        self.may_page = card.is_gpu and self.optimizer.pages and state_is_free

        # The range of micro-batch sizes. The largest is the per-GPU batch, which needs no gradient accumulation.
        self.largest = math.ceil(config.train.batch_size / machine.count) * profile.row_size
        self.smallest = requested.micro_batch or (self.largest if profile.task.rows_interact else profile.row_size)
        self.workload = Workload(profile.row, profile.row_size, self.largest)  # until the data is read
        # CPU timings vary from run to run, so on a CPU the plans are ranked by the fixed speeds in configs/cpu.yaml.
        dtype = DTYPES[self.precision]
        is_timed = card.is_gpu and card.timed
        self.speeds = cards.timed_speeds(card, dtype, 1) if is_timed else cards.stated_speeds(card, dtype)

        self.most_gpu_bytes = math.inf
        if failed:  # on the last retry the cap is 0: no plan meets it, so the one that uses the least memory is chosen
            self.most_gpu_bytes = LEANER * self.assess(failed[-1]).gpu_bytes if len(failed) < OOM_RETRIES else 0

    # What can run

    @cached_property
    def options(self) -> list[Settings]:
        """The settings that the recipe allows and that can train this model, each with the smallest micro-batch."""
        allowed = list(self._allowed())
        if possible := [option for option in allowed if not self._obstacle(option)]:
            return possible
        raise BadInput(str(self._obstacle(allowed[0])))

    def _allowed(self) -> Iterator[Settings]:
        """Yields every combination of settings that the recipe allows. `fit` chooses the paged fraction later."""
        requested, card = self.requested, self.machine.card

        def choices(fixed: bool | None, may_be_true: bool) -> list[bool]:
            if fixed is not None:
                return [fixed]
            return [False, True] if may_be_true else [False]

        is_mixed = self.precision != "fp32"
        compiling_pays = card.compile_speedup > WORTHWHILE and bool(self.profile.blocks and cards.find_compiler())
        for layout, half_weights, checkpointing, offload_activations, pin_memory in product(
            self.layouts,
            choices(requested.half_weights, is_mixed),
            choices(requested.offload_activations or requested.checkpointing, bool(self.profile.blocks)),
            choices(requested.offload_activations, card.is_gpu),
            reversed(choices(requested.pin_memory, card.is_gpu)),
        ):
            if is_mixed and not (half_weights or layout.takes_fp32_weights):
                continue
            if offload_activations and not checkpointing:
                continue
            yield Settings(
                engine=layout.engine,
                zero_stage=layout.zero_stage,
                offload=layout.offload,
                pin_memory=pin_memory,
                precision=self.precision,
                checkpointing=checkpointing,
                micro_batch=self.smallest,
                compile=compiling_pays and layout.zero_stage < 3 if requested.compile is None else requested.compile,
                half_weights=half_weights,
                paged_share=requested.paged_share or 0.0,
                offload_activations=offload_activations,
            )

    def _obstacle(self, settings: Settings) -> str | None:
        """Why these settings cannot train this model, and how to fix that. None if they can."""
        profile, train = self.profile, self.config.train
        if settings.compile and profile.loss_calls_autograd(settings):
            return "Compiled blocks do not support a loss that calls torch.autograd itself. Set plan.compile=false."
        if general := find_obstacle(settings, profile.task, train, self.optimizer):
            return general
        if settings.zero_stage and profile.complex_elements:
            return "ZeRO cannot hold complex parameters. Set plan.engine=accelerate."
        if settings.zero_stage and not (self.optimizer.known_elementwise or deepspeed_key(self.config)):
            return UNPROVEN_OPTIMIZER.format(train.optimizer)
        if settings.zero_stage < 3:
            return None
        if profile.quantized:
            return "ZeRO-3 cannot shard or offload 4-bit weights. Set plan.zero_stage=2, or drop model.quantize."
        if 0 in profile.trainable + profile.frozen:
            return "ZeRO-3 cannot hold a parameter with no elements. Make it a buffer, or set plan.zero_stage=2."
        if profile.is_compiled:
            return "ZeRO-3 cannot run a model that torch.compile has wrapped. Unwrap it, or set plan.zero_stage=2."
        if profile.loss_calls_autograd(settings):
            return "ZeRO-3 cannot run a loss that calls torch.autograd itself. Set plan.zero_stage=2, or lower."
        return None

    def is_risky(self, settings: Settings) -> bool:
        """Whether the run might stop: DDP on a reentrant checkpoint, or ZeRO-3 if ranks run different modules."""
        if settings.engine == "accelerate":
            return self.machine.count > 1 and self.profile.has_reentrant_checkpoint(settings)
        if settings.zero_stage < 3:
            return False
        from trainer.engines.deepspeed.guards import takes_one_path

        return not takes_one_path(self.profile.task, self.profile.skeleton)

    def usable(self, settings: Settings) -> bool:
        """False if the loss fails with these settings' 16-bit weights, and the recipe allows fp32 ones instead."""
        avoidable = not self.requested.half_weights and self.layouts[0].takes_fp32_weights
        return not avoidable or self.profile.works_with(replace(settings, micro_batch=self.smallest))

    # Predicting memory and time for given settings

    def planned_run(self, settings: Settings) -> memory.PlannedRun:
        return memory.PlannedRun(settings, self.config, self.profile, self.machine, self.optimizer)

    def assess(self, chosen: Settings, cost: Cost | None = None) -> Candidate:
        """Predicts the memory of exactly these settings. If no `cost` is given, traces the micro-batch to get one."""
        profile, settings = self.profile, Settings(**chosen.settings())
        run = self.planned_run(settings)
        accumulates = settings.micro_batch < self.largest
        gpu, host, gpu_bytes = memory.predict(run, cost or profile.cost(settings), accumulates)
        disk = memory.predict_disk(run)
        plan = Plan(
            **vars(settings),
            fits=not (gpu.short_gib or host.short_gib or disk.short_gib),
            card=self.machine.card.name,
            count=self.machine.count,
            parameters=sum(profile.trainable) + sum(profile.frozen) + sum(profile.quantized),
            trainable=sum(profile.trainable),
            size_unit=profile.task.size_unit,
            device=gpu,
            host=host,
            disk=disk,
            deepspeed=run.deepspeed if settings.zero_stage else None,
        )
        return Candidate(plan, gpu_bytes, max(gpu.short_gib * (1 - gpu.margin) * GIB, gpu_bytes - self.most_gpu_bytes))

    def fit(self, settings: Settings, cost: Cost | None = None) -> Candidate:
        """Assesses `settings` with the least paging of the optimizer's state that fits the GPU, in whole percent."""
        if not self.may_page or not layout_of(settings).pages:
            return self.assess(settings, cost)
        resident = self.assess(replace(settings, paged_share=0.0), cost)
        if resident.excess <= 0:
            return resident
        run = self.planned_run(settings)
        fraction = min(1.0, math.ceil(100 * (resident.excess + run.staging_bytes) / run.pageable_bytes) / 100)
        if fraction * run.pageable_bytes <= run.staging_bytes:  # the staging buffers would cost more than paging saves
            return resident
        return self.assess(replace(settings, paged_share=fraction), cost)

    def step_time(self, settings: Settings, speeds: cards.Speeds | None = None, exact: bool = False) -> speed.StepTime:
        """Predicts a step's time by scaling the smallest micro-batch's trace or, if `exact`, tracing the real size."""
        work = self.workload
        traced = settings if exact else replace(settings, micro_batch=self.smallest)
        cost, traced_size = self.work_of(traced)
        run = self.planned_run(replace(settings, micro_batch=max(settings.micro_batch, work.row_size)))  # 1 row or more
        return speed.predict(run, speeds or self.speeds, cost, traced_size, work.step_size)

    def work_of(self, settings: Settings) -> tuple[Cost, int]:
        """Returns the cost of a micro-batch of typical rows, and that micro-batch's size in rows or tokens."""
        work = self.workload
        rows = max(1, int(min(settings.micro_batch, work.step_size) // work.row_size))
        return self.profile.work(work.row, work.row_size, settings, rows), rows * work.row_size

    def speedup(self, before: Settings, after: Settings) -> float:
        return self.step_time(before).total / self.step_time(after).total

    def score(self, settings: Settings) -> float:
        """Returns the step time, with a 2% handicap for half weights and another for DeepSpeed. Lower is better."""
        handicaps = [settings.half_weights, layout_of(settings) != LAYOUTS[0]]
        return self.step_time(settings).total * SIMPLER ** sum(handicaps)

    # Choosing a plan

    def best(self) -> Candidate:
        """Returns the fastest plan that fits or, if none does, the one that comes closest to fitting."""
        safe = [option for option in self.options if not self.is_risky(option)]
        risky = [option for option in self.options if self.is_risky(option)]
        return self.fastest(safe) or self.fastest(risky) or self._leanest() or self.nearest(self.options)

    def fastest(self, options: list[Settings]) -> Candidate | None:
        """Returns the fastest of `options` that fits. Tracing is slow, so a plan is traced only if it could win."""
        best: Candidate | None = None

        def could_win(plan: Plan) -> bool:
            return best is None or self.score(plan) < self.score(best.plan)

        # Activation checkpointing adds time, and activation offload adds more, so plans without them come first.
        for savings in (False, False), (True, False), (True, True):
            bounds: list[Plan] = []
            for option in (each for each in options if (each.checkpointing, each.offload_activations) == savings):
                empty = self.fit(option, NO_ACTIVATIONS)
                if not (empty.fits and self.usable(option)):
                    continue
                quicker = replace(empty.plan, checkpointing=option.offload_activations, offload_activations=False)
                if best and not any(map(could_win, self._grown(quicker))):
                    continue
                # A larger micro-batch pushes at least as much optimizer state out to host RAM, which costs time.
                # So timing each size with the smallest one's `paged_share` gives its best case, with no new trace.
                if (smallest := self.roomy(option) or self.fit(option)).fits:
                    bounds += self._grown(smallest.plan)
            for bound in sorted(bounds, key=self.score):
                if could_win(bound):
                    found = self.fit(bound)
                    if found.fits and could_win(found.plan):
                        best = found
        return best

    def roomy(self, settings: Settings) -> Candidate | None:
        """Returns the plan if it fits with a high estimate of its activations, which saves small runs a trace."""
        found = self.assess(settings, self.profile.estimate(settings))
        return found if found.fits else None

    def _grown(self, plan: Plan) -> list[Plan]:
        """Lists `plan` at each doubled micro-batch that is faster. With BatchNorm, only the largest that fits."""
        self.step_time(plan)  # runs a trace first, since `doubled` must know whether the model can be traced
        grown = [plan]
        while doubled := self.doubled(grown[-1]):
            if not self.profile.has_batch_norm and self.speedup(grown[-1], doubled) < WORTHWHILE:
                break
            grown.append(doubled)
        if self.profile.has_batch_norm:
            return [next((each for each in reversed(grown) if self.fit(each).fits), plan)]
        return grown

    def doubled(self, plan: Plan) -> Plan | None:
        """Returns `plan` with twice the micro-batch, up to a whole step, or None if the micro-batch cannot grow."""
        if plan.micro_batch >= self.largest or self.requested.micro_batch or self.profile.method == UNKNOWN:
            return None
        return replace(plan, micro_batch=min(2 * plan.micro_batch, self.largest))

    def _leanest(self) -> Candidate | None:
        """Returns the plan with the least GPU memory, for when none saves the usual 15% after running out of memory."""
        if not self.failed:
            return None
        unlimited = Planner(self.config, self.profile, self.machine)  # no GPU cap, so its plans need less host RAM
        found = [planner.fit(option) for option in filter(self.usable, self.options) for planner in (self, unlimited)]
        failed_bytes = self.assess(self.failed[-1]).gpu_bytes
        leaner = [replace(each, excess=0) for each in found if each.plan.in_memory and each.gpu_bytes < failed_bytes]
        return min(leaner, key=lambda each: each.gpu_bytes, default=None)

    def nearest(self, options: list[Settings]) -> Candidate:
        """Returns the plan closest to fitting. A GPU shortfall counts first, since host RAM is easier to add."""

        def shortfall(found: Candidate) -> tuple[float, float]:
            return found.plan.device.short_gib, found.plan.host.short_gib

        plain = [option for option in options if option.offload_activations == options[0].offload_activations]
        bounds = sorted((self.fit(option, NO_ACTIVATIONS) for option in plain), key=shortfall)
        near = [found.plan for found in bounds[:8]]
        if len(plain) < len(options):
            near += [replace(plan, offload_activations=True) for plan in near if plan.checkpointing]
        return min(map(self.fit, near), key=shortfall)

    def anything_fits(self, cost_of: Callable[[Settings], Cost] | None = None) -> bool:
        """Whether any plan fits in memory and on disk. It traces only those that need least memory, which is enough."""
        cost_of = cost_of or self.profile.cost
        hopeful = [option for option in self.options if self.fit(option, NO_ACTIVATIONS).plan.fits]
        lean = [option for option in hopeful if option.checkpointing] or hopeful
        lean = [option for option in lean if option.half_weights and self.usable(option)] or lean
        lean.sort(key=lambda option: not option.offload_activations)
        return any(self.fit(option, cost_of(option)).plan.fits for option in lean)
