# One task and small guards. It says nothing about mathematics.
version: 1
tasks: [arc_easy]
guard-prompts: 16
long-document-tokens: 1024
