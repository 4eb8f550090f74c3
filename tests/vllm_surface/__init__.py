"""Runs the options of a vLLM release, and published recipes, through our command line."""
