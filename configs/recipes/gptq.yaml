# For runtimes that read GPTQ's layout. vLLM takes it only without zero points.
version: 1
method: gptq
format: gptq
symmetric: true
