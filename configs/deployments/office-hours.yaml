# Warm before the morning, up to four replicas under load, and none on a quiet night.
version: 1
scheduling-policy: priority
models:
  chat:
    model: HuggingFaceTB/SmolLM2-1.7B-Instruct
    max-model-len: 4K
    threads: 8
    autoscaling:
      min-replicas: 0
      max-replicas: 4
      timezone: Europe/Oslo
      schedule:
        - {from: "07:45", to: "18:00", days: [mon, tue, wed, thu, fri], min-replicas: 2}
    rollout:
      steps: [10, 50]
      step-seconds: 600
  autocomplete:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    threads: 2
    autoscaling: {warm-spares: 1, max-replicas: 2}
