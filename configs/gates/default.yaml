# What `specserve eval` does by default, and what other gate files start from.
version: 1
tasks: [arc_easy, lambada_openai]
optional-tasks: [gsm8k]  # the smallest models solve too few of its problems to be judged by it
margin: 2
batch-items: 100
max-kl: 0.1
max-length-change: 10
guard-prompts: 32
long-document-tokens: 2048
