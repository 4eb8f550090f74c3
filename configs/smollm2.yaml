# SmolLM2-1.7B-Instruct, drafted by the 135M. `make serve` runs this.
version: 1
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
spec-model: HuggingFaceTB/SmolLM2-135M-Instruct
