"""Turns settings into a warm engine."""
