# No accelerator: everything counts as host memory.
name: cpu
capability: 0
memory_gib: 0
peer_to_peer: true
tflops: 0.15        # measured: an fp32 matrix product on 2 AMD EPYC cores
runtime_gib: 0
