# NVIDIA A100, 40 GB.
name: a100_40gb
matches: A100
capability: 8.0
memory_gib: 39.4  # about what torch reports
peer_to_peer: true
tflops: 312  # NVIDIA's dense 16-bit figure
# Large matrix products, as users report them for this GPU:
# https://github.com/zzc0721/torch-performance-test-data (database.md)
product_tflops: 246
fp32_tflops: 18
bandwidth_gbs: 1555  # NVIDIA's figure
link_gbs: 25  # PCIe 4.0 x16 in practice
runtime_gib: 0.8  # an estimate
