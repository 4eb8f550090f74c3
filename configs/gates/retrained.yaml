# For a model that was trained further or fine-tuned. It is meant to differ from its baseline, so only the tasks
# judge it: no working model reaches these limits.
version: 1
max-kl: 100
max-length-change: 10000
