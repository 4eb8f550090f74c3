# An 8B model on one A100 (40 or 80 GB): `specserve serve MODEL --config a100`. Sized from the GPU's data, not measured.
version: 1
device: cuda
gpu-memory-utilization: 0.9
max-num-seqs: 256
max-num-batched-tokens: 2048
