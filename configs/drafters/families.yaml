# The drafters that a target gets when none is named and its checkpoint has no MTP layer. Every line that fits is tried,
# in this order, until one can be fetched and loaded.
#
# A head or an assistant is trained for one model, so its line states that model's width and number of layers. Where
# several models share a shape, `name-has` is a part of the target's hub id or path, in any case.
# A draft model needs only the same tokenizer. Below `from-billions` of parameters, it is too large a share of the target to pay.
version: 2
families:
  llama:
    - {vocab-sizes: [128256], width: 4096, layers: 32, drafter: RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3}
    - {vocab-sizes: [128256], width: 4096, layers: 32, drafter: z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat}
    - {vocab-sizes: [128256], width: 8192, layers: 80, drafter: RedHatAI/Llama-3.3-70B-Instruct-speculator.eagle3}
    - {vocab-sizes: [128256], from-billions: 3, drafter: meta-llama/Llama-3.2-1B-Instruct}
    - {vocab-sizes: [49152], from-billions: 0.3, drafter: HuggingFaceTB/SmolLM2-135M-Instruct}
    - {vocab-sizes: [32000], from-billions: 6, drafter: TinyLlama/TinyLlama-1.1B-Chat-v1.0}
  qwen2:
    - {vocab-sizes: [151936, 152064], from-billions: 3, drafter: Qwen/Qwen2.5-0.5B-Instruct}
  qwen3:
    - {width: 2560, layers: 36, drafter: z-lab/Qwen3-4B-DFlash-b16}
    - {width: 4096, layers: 36, drafter: RedHatAI/Qwen3-8B-speculator.eagle3}
    - {width: 4096, layers: 36, drafter: z-lab/Qwen3-8B-DFlash-b16}
    - {width: 5120, layers: 40, drafter: RedHatAI/Qwen3-14B-speculator.eagle3}
    - {width: 5120, layers: 64, drafter: RedHatAI/Qwen3-32B-speculator.eagle3}
    - {vocab-sizes: [151936], from-billions: 3.5, drafter: Qwen/Qwen3-0.6B}
  qwen3_moe:
    - {width: 2048, layers: 48, name-has: coder, drafter: z-lab/Qwen3-Coder-30B-A3B-DFlash}
    - {width: 2048, layers: 48, drafter: RedHatAI/Qwen3-30B-A3B-Instruct-2507-speculator.eagle3}
    - {width: 4096, layers: 94, name-has: instruct-2507, drafter: RedHatAI/Qwen3-235B-A22B-Instruct-2507-speculator.eagle3}
    - {width: 4096, layers: 94, drafter: RedHatAI/Qwen3-235B-A22B-speculator.eagle3}
  qwen3_5:
    - {width: 2560, layers: 32, drafter: z-lab/Qwen3.5-4B-DFlash}
    - {width: 4096, layers: 32, drafter: z-lab/Qwen3.5-9B-DFlash}
    - {width: 5120, layers: 64, name-has: qwen3.6, drafter: z-lab/Qwen3.6-27B-DFlash}
    - {width: 5120, layers: 64, drafter: z-lab/Qwen3.5-27B-DFlash}
  qwen3_5_moe:
    - {width: 2048, layers: 40, name-has: qwen3.6, drafter: z-lab/Qwen3.6-35B-A3B-DFlash}
    - {width: 2048, layers: 40, drafter: z-lab/Qwen3.5-35B-A3B-DFlash}
    - {width: 3072, layers: 48, drafter: z-lab/Qwen3.5-122B-A10B-DFlash}
    - {width: 4096, layers: 60, drafter: z-lab/Qwen3.5-397B-A17B-DFlash}
  gpt_oss:
    - {width: 2880, layers: 24, drafter: RedHatAI/gpt-oss-20b-speculator.eagle3}
    - {width: 2880, layers: 24, drafter: z-lab/gpt-oss-20b-DFlash}
    - {width: 2880, layers: 36, drafter: RedHatAI/gpt-oss-120b-speculator.eagle3}
    - {width: 2880, layers: 36, drafter: z-lab/gpt-oss-120b-DFlash}
  gemma4:
    - {width: 1536, layers: 35, drafter: google/gemma-4-E2B-it-assistant}
    - {width: 2560, layers: 42, drafter: google/gemma-4-E4B-it-assistant}
    - {width: 2816, layers: 30, drafter: google/gemma-4-26B-A4B-it-assistant}
    - {width: 2816, layers: 30, drafter: RedHatAI/gemma-4-26B-A4B-it-speculator.eagle3}
    - {width: 5376, layers: 60, drafter: google/gemma-4-31B-it-assistant}
    - {width: 5376, layers: 60, drafter: RedHatAI/gemma-4-31B-it-speculator.eagle3}
  gemma4_unified:
    - {vocab-sizes: [262144], from-billions: 10, drafter: google/gemma-4-12B-it-assistant}
