"""The accounting of the KV cache: blocks, the prefix cache, swap and compression. It uses no tensors."""
