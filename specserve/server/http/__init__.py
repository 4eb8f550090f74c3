"""The HTTP layer: connections, keys, request bodies and errors."""
