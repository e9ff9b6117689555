"""Python runs this as it starts, so a job's ranks and their children all see the simulated GPU."""

import ctypes
import gc
import os
import traceback

gc.set_threshold(100_000)  # or collections would take a quarter of the time of the imports
try:
    ctypes.CDLL(os.environ["SIMULATED_GPU_LIBRARY"])  # before torch is imported, which notes that it has no CUDA
    from tests.simulated_gpu import cuda

    cuda.install()
except Exception:  # Python would only print it, and the job would then pass on the CPU
    traceback.print_exc()
    os._exit(1)
