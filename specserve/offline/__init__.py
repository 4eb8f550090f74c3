"""The parts of vLLM's offline interface that scripts use beside `LLM`."""
