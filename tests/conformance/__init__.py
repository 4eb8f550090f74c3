"""Runs published files through specserve beside transformers: `make conformance FILES=FOLDER`."""
