version: 1
model: org/model
revision: v2
dtype: bfloat16
quantization: int8
no-quantize-activations: true
kv-cache-dtype: fp8
max_model_len: 4K
max-num-seqs: 32
kv-cache-memory-bytes: 2g
enable-prefix-caching: false
scheduling-policy: priority
swap-space: 1
speculative-config:
  model: org/drafter
  num_speculative_tokens: 6
override-generation-config: {temperature: 0.6}
hf-overrides: '{"rope_theta": 500000}'
trust-remote-code: true
port: 9000
served-model-name: [chat, assistant]
api-key: sk-one
queue-timeout: 30
require-gate: true
reasoning-parser: qwen3
default-chat-template-kwargs: {enable_thinking: false}
