# No accelerator: everything counts as host memory.
name: cpu
capability: 0
memory_gib: 0
peer_to_peer: true
timed: true         # a plan's times come from a short product on this machine
# Round figures for two cores. They only rank plans, so that the choice does not vary with a timing.
product_tflops: 0.21
fp32_tflops: 0.14
bandwidth_gbs: 30   # as timed on Zen 3 cores
link_gbs: 1         # gloo between processes
runtime_gib: 0
