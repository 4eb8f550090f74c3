"""Runs the steps that the scheduler emits, on the models and the KV memory."""
