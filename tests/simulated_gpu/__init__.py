"""A V100 or an RTX 4090 D inside the CPU build of torch. README.md says how to use it."""
