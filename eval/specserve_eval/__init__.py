"""Evidence about the quality of a model as specserve runs it."""
