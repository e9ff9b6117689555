# NVIDIA L20.
name: l20
matches: L20$
capability: 8.9
memory_gib: 44.4  # about what torch reports
# Over PCIe. In a VM it can be reported and still hang (https://github.com/NVIDIA/nccl/issues/417);
# the first all-reduce finds that out, and the launcher turns it off.
peer_to_peer: true
tflops: 119  # NVIDIA's dense 16-bit figure
# Large matrix products, as users report them for this GPU:
# https://github.com/zzc0721/torch-performance-test-data/issues/107
product_tflops: 114
fp32_tflops: 37
bandwidth_gbs: 864  # NVIDIA's figure
link_gbs: 25  # PCIe 4.0 x16 in practice
runtime_gib: 0.8  # an estimate
