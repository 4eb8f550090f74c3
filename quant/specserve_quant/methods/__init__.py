"""The arithmetic that chooses codes for one matrix, given the statistics of its inputs."""
