# NVIDIA L40S.
name: l40s
matches: L40S
capability: 8.9
memory_gib: 44.4  # about what torch reports
# Over PCIe. In a VM it can be reported and still hang (https://github.com/NVIDIA/nccl/issues/417);
# the first all-reduce finds that out, and the launcher turns it off.
peer_to_peer: true
tflops: 362  # NVIDIA's dense 16-bit figure
# Large matrix products, as users report them for this GPU:
# https://github.com/zzc0721/torch-performance-test-data (database.md)
product_tflops: 269
fp32_tflops: 47
bandwidth_gbs: 864  # NVIDIA's figure
link_gbs: 25  # PCIe 4.0 x16 in practice
runtime_gib: 0.8  # an estimate
