version: 1
keys:
  - {name: web, key: "sk-one", highest-priority: -1}
  - {name: batch, key: "sk-two", requests-per-minute: 600, tokens-per-minute: 100k, highest-priority: 1}
