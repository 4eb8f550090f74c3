# An 8B model on one A10G (24 GB): `specserve serve MODEL --config a10g`. Sized from the GPU's data, not measured.
version: 1
device: cuda
gpu-memory-utilization: 0.9
max-num-seqs: 64
max-num-batched-tokens: 1024
max-model-len: 16384
