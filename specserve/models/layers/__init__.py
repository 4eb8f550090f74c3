"""The parts of a decoder layer. Each holds its weights, and is written once against the op interface."""
