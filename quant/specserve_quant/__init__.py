"""The methods that quantize a model, and the pass over its layers."""
