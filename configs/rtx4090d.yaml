# NVIDIA GeForce RTX 4090 D.
name: rtx4090d
matches: RTX 4090 ?D
capability: 8.9
memory_gib: 23.5  # about what torch reports of nvidia-smi's 24,564 MiB
# No peer-to-peer (https://github.com/NVIDIA/nccl/issues/1127), and NCCL can hang when it tries
# (https://github.com/NVIDIA/nccl-tests/issues/117).
peer_to_peer: false
tflops: 147  # dense bf16 with fp32 sums, from the GPU's cores and clock
# Large matrix products, as users report them for this GPU:
# https://github.com/zzc0721/torch-performance-test-data (database.md)
product_tflops: 149
fp32_tflops: 50
bandwidth_gbs: 1008  # NVIDIA's figure
link_gbs: 25  # PCIe 4.0 x16 in practice
runtime_gib: 0.8  # an estimate
