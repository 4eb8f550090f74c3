version: 1
models:
  chat: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
