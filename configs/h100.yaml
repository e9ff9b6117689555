# NVIDIA H100 SXM. The PCIe and NVL cards are slower, and are timed instead.
name: h100
matches: H100 80GB HBM3
capability: 9.0
memory_gib: 79.2  # about what torch reports
peer_to_peer: true
tflops: 989  # NVIDIA's dense 16-bit figure
# Large matrix products, as users report them for this GPU:
# https://github.com/zzc0721/torch-performance-test-data (database.md)
product_tflops: 784
fp32_tflops: 52
bandwidth_gbs: 3350  # NVIDIA's figure
link_gbs: 50  # PCIe 5.0 x16 in practice
nvlink_gbs: 360  # 80% of NVIDIA's figure
runtime_gib: 0.8  # an estimate
