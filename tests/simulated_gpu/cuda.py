"""The C functions under `torch.cuda`. torch's own Python above them runs as it is."""

import os
from types import SimpleNamespace

import torch

from tests.simulated_gpu import device, kernels, libraries, streams
from tests.simulated_gpu.device import CARD

CONTEXT_BYTES = 2**29  # what the driver itself takes


def install():
    device.count.value = int(os.environ["SIMULATED_GPU_COUNT"])
    device.index.value = int(os.environ.get("LOCAL_RANK", 0)) % device.count.value
    device.limit_bytes.value = CARD.total_bytes
    _install_device()
    _install_memory()
    _install_streams()
    kernels.install()
    libraries.install()


def _install_device():
    def properties(index):
        return SimpleNamespace(
            name=CARD.name,
            gcnArchName=CARD.name,
            uuid=f"0000-{index}",
            major=CARD.capability[0],
            minor=CARD.capability[1],
            total_memory=CARD.total_bytes,
            multi_processor_count=CARD.multiprocessors,
            warp_size=32,
            memory_clock_rate=CARD.memory_khz,
            memory_bus_width=CARD.bus_bits,
        )

    def set_device(index):
        device.index.value = index

    torch.version.cuda, architectures = CARD.wheel
    torch._C._cuda_init = lambda: None
    torch._C._cuda_getCompiledVersion = lambda: 12060
    torch._C._cuda_getArchFlags = lambda: architectures
    torch._C._cuda_getDeviceCount = torch.cuda._device_count_nvml = lambda: device.count.value
    torch._C._cuda_getDevice = lambda: device.index.value
    torch._C._cuda_setDevice = set_device
    torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = lambda index: index
    torch.cuda._get_device_properties = properties
    torch.cuda.default_generators = (device.generator,) * device.count.value
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: 0


def _install_memory():
    """Nothing is cached, so the reserved bytes are the allocated ones."""

    def statistics(index):
        sizes = {"all": {"current": device.allocated_bytes.value, "peak": device.peak_bytes.value}}
        return {"allocated_bytes": sizes, "reserved_bytes": sizes, "active_bytes": sizes, "num_alloc_retries": 0}

    def reset_peak(index):
        device.peak_bytes.value = device.allocated_bytes.value

    def set_fraction(fraction, index):
        device.limit_bytes.value = int(fraction * CARD.total_bytes)

    def free_and_total(index):
        return CARD.total_bytes - CONTEXT_BYTES - device.allocated_bytes.value, CARD.total_bytes

    torch._C._cuda_memoryStats = statistics
    torch._C._cuda_resetPeakMemoryStats = reset_peak
    torch._C._cuda_getMemoryFraction = lambda index: device.limit_bytes.value / CARD.total_bytes
    torch._C._cuda_setMemoryFraction = set_fraction
    torch._C._cuda_getAllocatorBackend = lambda: "native"
    torch._C._cuda_emptyCache = lambda: None
    torch.cuda._cudart = SimpleNamespace(cudaMemGetInfo=free_and_total)


def _install_streams():
    def set_sync_debug_mode(mode):
        streams.waits_raise = mode == 2

    default_stream = streams.Stream()
    torch.cuda.Stream, torch.cuda.Event = streams.Stream, streams.Event
    torch.cuda.stream = streams.StreamContext
    torch.cuda.current_stream = streams.current
    torch.cuda.default_stream = lambda device=None: default_stream
    torch.cuda.synchronize = streams.synchronize
    torch.cuda.is_current_stream_capturing = torch.cuda.graphs.is_current_stream_capturing = lambda: False
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    torch._C._cuda_set_sync_debug_mode = set_sync_debug_mode
