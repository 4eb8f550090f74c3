# Half the margin, a fifth of the KL, and more items to show that with.
version: 1
tasks: [arc_easy, lambada_openai, piqa, {name: hellaswag, metric: acc_norm}]
optional-tasks: [gsm8k]
margin: 1
max-kl: 0.02
retrieval-margin: 5
max-changed: 5
max-cut-off: 10
guard-prompts: 48
long-document-tokens: 8192
