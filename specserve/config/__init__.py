"""The settings: how they are declared, read from flags and files, and checked."""
