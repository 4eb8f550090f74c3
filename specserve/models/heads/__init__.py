"""Draft heads: a few layers that guess from the target's hidden states."""
