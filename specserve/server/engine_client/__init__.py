"""The API process's side of its engines: the queue, dispatch, and recovery."""
