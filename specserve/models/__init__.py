"""The models: their config, their layers, one file for each family, and the loading of their weights."""
