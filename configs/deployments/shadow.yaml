# The variant needs a PASS first: specserve eval HuggingFaceTB/SmolLM2-135M-Instruct --quantization int8 --gate quick
version: 1
models:
  chat:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    variants:
      int8: {quantization: int8, shadow: 20}
