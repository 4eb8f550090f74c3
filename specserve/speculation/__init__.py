"""Guessing the next tokens. Nothing in here can change an output, only how fast it comes."""
