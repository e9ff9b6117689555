# No accelerator: everything counts as host memory.
name: cpu
capability: 0
memory_gib: 0
peer_to_peer: true
tflops: 0.3         # measured: an fp32 matrix product on 2 AMD EPYC cores
bandwidth_gbs: 15   # of its memory: a round figure for two cores; it only ranks plans
runtime_gib: 0
