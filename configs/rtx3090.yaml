# NVIDIA GeForce RTX 3090.
name: rtx3090
matches: RTX 3090$
capability: 8.6
memory_gib: 23.6  # about what torch reports
peer_to_peer: false
tflops: 71  # dense bf16 with fp32 sums, from the GPU's cores and clock
# Large matrix products, as users report them for this GPU, which runs above its rated clock:
# https://github.com/zzc0721/torch-performance-test-data (database.md)
product_tflops: 76
fp32_tflops: 24.7
bandwidth_gbs: 936  # NVIDIA's figure
link_gbs: 25  # PCIe 4.0 x16 in practice
runtime_gib: 0.8  # an estimate
