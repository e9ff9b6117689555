# NVIDIA A100, 80 GB.
name: a100_80gb
matches: A100
capability: 8.0
memory_gib: 79.2  # about what torch reports
peer_to_peer: true
tflops: 312  # NVIDIA's dense 16-bit figure
# Large matrix products, as users report them for the SXM card:
# https://github.com/zzc0721/torch-performance-test-data (database.md)
product_tflops: 265
fp32_tflops: 19
bandwidth_gbs: 2039  # NVIDIA's figure
link_gbs: 25  # PCIe 4.0 x16 in practice
runtime_gib: 0.8  # an estimate
