"""Checkpoint formats, and the methods that quantize a model."""
