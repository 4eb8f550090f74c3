# An 8B model on one H100 or H200: `specserve serve MODEL --config h100`. Sized from the GPU's data, not measured.
version: 1
device: cuda
gpu-memory-utilization: 0.9
max-num-seqs: 512
max-num-batched-tokens: 4096
