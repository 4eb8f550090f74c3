"""What the server's processes share: children, logs, signals, and the machine's limits."""
