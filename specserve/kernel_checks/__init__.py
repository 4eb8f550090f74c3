"""Checks of a backend's kernels on random operands. `specserve doctor` and the self-test at start-up both run them."""
