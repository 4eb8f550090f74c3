"""Decides which requests run in each step. It uses no tensors."""
