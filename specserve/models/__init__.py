"""Checkpoints as models: their shape, weights, tokenizer and forward pass."""
