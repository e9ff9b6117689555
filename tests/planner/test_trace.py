import pytest
import torch
from torch.profiler import profile

from tests.support import models
from trainer.objective import Objective
from trainer.planner.profile import Profile
from trainer.plans import Settings
from trainer.tasks.causal_lm.task import CausalLM
from trainer.tasks.splits import Splits


def allocator_peak(objective, batch):
    """From the CPU allocator's own records."""
    for parameter in objective.parameters():
        parameter.grad = torch.zeros_like(parameter)
    with profile(profile_memory=True) as profiler:
        objective(batch)["loss"].backward()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max().item()


@pytest.mark.parametrize("kind", ["gpt_neox", "qwen2", "bloom"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_three_fake_blocks_predict_eight_real_ones(kind, checkpointing, tmp_path):
    models.language_model(kind, num_hidden_layers=8).save_pretrained(tmp_path)
    task = CausalLM({"name": str(tmp_path)}, {"train": "unused", "max_length": 64})
    settings = Settings("accelerate", 0, "none", False, "fp32", checkpointing, 1024, False)
    found = Profile(Splits(task, 0), on_gpu=False)
    predicted = found.cost(settings).peak
    assert not found.obstacle
    objective = Objective(task, task.build_model().train(), settings, torch.device("cpu"))
    assert predicted == pytest.approx(allocator_peak(objective, task.collate([found.row] * 16)), rel=0.05)
