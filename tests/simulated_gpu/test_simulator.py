"""The simulated GPU notices what the other tests rely on it to notice."""

from tests.simulated_gpu import jobs

PROGRAM = """
import pytest, torch
from tests.simulated_gpu import counts

def copy_on_a_side_stream(waits):
    counts.clear()
    side, written = torch.cuda.Stream(), torch.ones(4, device="cuda")
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        return torch.zeros(4, pin_memory=True).copy_(written, non_blocking=True)

copy_on_a_side_stream(waits=False)
assert counts.races.total() == 1
copied = copy_on_a_side_stream(waits=True)
assert not counts.races and counts.copied_bytes == {"from device": 16} and not copied.any()
torch.cuda.synchronize()
assert copied.all()

class Reading(torch.nn.Module):
    def forward(self, x):
        return x * x.sum().item()

counts.clear()
assert Reading()(torch.ones(2, device="cuda")).tolist() == [2, 2]
assert (counts.waits.total(), counts.waits_in_passes.total()) == (2, 1)

with pytest.raises(RuntimeError, match="same device"):
    torch.ones(2, device="cuda") + torch.ones(2)
with pytest.raises(torch.OutOfMemoryError):
    torch.empty(17 * 2**30, dtype=torch.uint8, device="cuda")
assert torch.cuda.get_device_capability() == (7, 0) and not torch.cuda.memory_allocated()
assert torch.empty(2, device="cuda").isnan().all()
"""


def test_it_notices_races_waits_mixed_devices_and_a_full_gpu():
    jobs.python("-c", PROGRAM, card="v100").succeed()
