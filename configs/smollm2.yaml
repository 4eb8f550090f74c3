# SmolLM2-1.7B-Instruct, which finds the 135M as its drafter. `make serve` runs this.
version: 1
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
