version: 1
margin: 1.5
tasks:
  - arc_easy
  - {name: gsm8k, metric: exact_match, filter: flexible-extract, num_fewshot: 3, max_items: 500}
  - {name: questions.csv, match: last_number, max_tokens: 300, chat: false}
optional-tasks: [piqa]
max-kl: 0.05
max-length-change: 15
guard-prompts: 8
long-document-tokens: 512
batch-items: 50
max-items: 900
