"""The GPUs that can be simulated, as torch reports them."""

from dataclasses import dataclass

# The CUDA version of the torch wheel that launch.sh installs for a GPU, and the architectures that it has kernels for.
CU126 = ("12.6", "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90")
CU130 = ("13.0", "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120")


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    gib: float
    wheel: tuple[str, str]
    multiprocessors: int
    memory_khz: int
    bus_bits: int
    flops: float  # of dense 16-bit products, by the data sheet
    bytes_per_second: float  # of its memory, by the data sheet

    @property
    def total_bytes(self):
        return int(self.gib * 2**30)

    @property
    def is_ampere_or_newer(self):
        return self.capability >= (8, 0)


CARDS = {
    "v100": Card("Tesla V100-SXM2-16GB", (7, 0), 15.78, CU126, 80, 877_000, 4096, 112e12, 900e9),
    "4090d": Card("NVIDIA GeForce RTX 4090 D", (8, 9), 23.5, CU130, 114, 10_501_000, 384, 147e12, 1008e9),
    "l40s": Card("NVIDIA L40S", (8, 9), 44.4, CU130, 142, 9_001_000, 384, 362e12, 864e9),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 79.2, CU130, 132, 2_619_000, 5120, 989e12, 3350e9),
}
