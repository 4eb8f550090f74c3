# FP8 weights, and scales for an FP8 KV cache.
version: 1
method: fp8
kv-cache-dtype: fp8
