"""`specserve quantize`: from a recipe and a model to a finished folder."""
