"""Readers for the text files and tables that users bring."""
