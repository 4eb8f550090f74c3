"""Trains a drafter on the target's own replies: the work of `specserve train-draft`."""
