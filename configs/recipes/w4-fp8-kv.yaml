# The least memory: 4-bit weights, and scales for an FP8 KV cache.
version: 1
method: auto
kv-cache-dtype: fp8
