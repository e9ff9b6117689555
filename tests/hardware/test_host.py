import sys

from tests.support.processes import Job

# In a process of its own, since malloc's state is the whole process's.
FREE_200_MIB = """
from trainer.hardware import host
heap, before = host.Heap(), host.resident()
blocks = [b"x" * 2**22 for _ in range(50)]
del blocks
for budget in (before + 2**29, before + 2**26):
    heap.hold_to(budget, host.resident())
    print((host.resident() - before) // 2**20)
"""


def test_freed_memory_is_kept_within_the_budget_and_returned_beyond_it():
    within, beyond = map(int, Job([sys.executable, "-c", FREE_200_MIB]).succeed().stdout.split())
    assert within >= 195 and beyond <= 5
