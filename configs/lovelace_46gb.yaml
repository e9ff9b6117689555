# NVIDIA L40, "46 GB" in nvidia-smi. The L40S and the L20 have files of their own.
name: lovelace_46gb
matches: L40$
capability: 8.9
memory_gib: 44.4  # about what torch reports
# Over PCIe. In a VM it can be reported and still hang (https://github.com/NVIDIA/nccl/issues/417);
# the first all-reduce finds that out, and the launcher turns it off.
peer_to_peer: true
tflops: 181  # NVIDIA's dense 16-bit figure
# Estimates, since no measurement was found: 85% of the data sheet, between the L40S's 74% and the L20's 96%.
product_tflops: 154
fp32_tflops: 42
bandwidth_gbs: 864  # NVIDIA's figure
link_gbs: 25  # PCIe 4.0 x16 in practice
runtime_gib: 0.8  # an estimate
