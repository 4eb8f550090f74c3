# The draft model that a target gets when none is named. The first line that fits counts, and the tokenizers must match.
# Below from-billions of parameters, the drafter is too large a share of the target to pay.
version: 1
families:
  - {model-type: llama, vocab-sizes: [49152], from-billions: 0.3, drafter: HuggingFaceTB/SmolLM2-135M-Instruct}
  - {model-type: llama, vocab-sizes: [128256], from-billions: 3, drafter: meta-llama/Llama-3.2-1B-Instruct}
  - {model-type: llama, vocab-sizes: [32000], from-billions: 6, drafter: TinyLlama/TinyLlama-1.1B-Chat-v1.0}
  - {model-type: qwen2, vocab-sizes: [151936, 152064], from-billions: 3, drafter: Qwen/Qwen2.5-0.5B-Instruct}
  - {model-type: qwen3, vocab-sizes: [151936], from-billions: 3.5, drafter: Qwen/Qwen3-0.6B}
