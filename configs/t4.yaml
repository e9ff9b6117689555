# NVIDIA T4.
name: t4
matches: Tesla T4
capability: 7.5
memory_gib: 14.6  # about what torch reports
peer_to_peer: true
tflops: 65  # NVIDIA's dense 16-bit figure
# Large matrix products, as users report them for this GPU:
# https://github.com/zzc0721/torch-performance-test-data (database.md)
product_tflops: 42
fp32_tflops: 4.3
bandwidth_gbs: 320  # NVIDIA's figure
link_gbs: 12  # PCIe 3.0 x16 in practice
runtime_gib: 0.7  # an estimate
