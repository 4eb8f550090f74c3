"""Which tokens run in a step, and which KV blocks hold them. No tensors."""
