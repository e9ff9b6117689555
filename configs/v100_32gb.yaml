# NVIDIA V100, 32 GB. Only torch's cu126 builds hold kernels for it.
name: v100_32gb
matches: V100
capability: 7.0
memory_gib: 31.74  # as torch reports it in users' out-of-memory errors
peer_to_peer: true
tflops: 112  # NVIDIA's dense 16-bit figure for the PCIe card
# Large matrix products, as users report them for a V100S:
# https://github.com/zzc0721/torch-performance-test-data (database.md)
product_tflops: 89
fp32_tflops: 13.5
bandwidth_gbs: 900  # NVIDIA's figure
link_gbs: 12  # PCIe 3.0 x16 in practice
runtime_gib: 0.7  # an estimate
