import sys

from tests.support.processes import Job

# In a process of its own, since malloc's state is the whole process's.
FREE_200_MIB = """
import mmap, time
from trainer.runtime import allocator, limits

def outside_the_heap(mebibytes):
    with mmap.mmap(-1, mebibytes * 2**20) as block:
        for _ in range(mebibytes):
            block.write(b"x" * 2**20)
        time.sleep(0.3)
        return (limits.resident() - before) // 2**20 - mebibytes

allocator.keep_freed_memory()
before = limits.resident()
for room in (2**30, 2**27):
    with allocator.malloc_held_below((before + room) / allocator.FRACTION_OF_LIMIT):
        outside_the_heap(300)
        blocks = [b"x" * 2**22 for _ in range(50)]
        time.sleep(0.3)
        del blocks
        print(outside_the_heap(50), outside_the_heap(200))
"""


def test_freed_memory_is_kept_unless_it_raises_the_peak_or_nears_the_limit():
    kept, past_peak, near_limit, _ = map(int, Job([sys.executable, "-c", FREE_200_MIB]).succeed().stdout.split())
    assert kept >= 195 and past_peak <= 5 and near_limit <= 5


def test_pages_that_a_forked_worker_shares_count_once():
    program = """
import multiprocessing, time
from trainer.runtime import limits
before, held = limits.resident(), b"x" * 2**28
multiprocessing.get_context("fork").Process(target=time.sleep, args=[60], daemon=True).start()
print((limits.resident() + limits.held_by_helpers(with_launcher=False) - before) / len(held))
"""
    assert 0.95 < float(Job([sys.executable, "-c", program], cold=True).succeed().stdout) < 1.2
