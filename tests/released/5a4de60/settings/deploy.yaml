version: 1
port: 9000
max-model-len: 2K
models:
  chat:
    model: org/model
    rollout:
      steps: [10, 40]
      step-seconds: 0
      step-requests: 20
      max-slowdown: 2
      max-extra-errors: 0.02
      max-length-change: 0.5
      start-timeout: 600
  code:
    model: org/coder
    routing: round-robin
    cpus: 2
    gpus: 0
    autoscaling:
      min-replicas: 1
      max-replicas: 4
      warm-spares: 1
      target-waiting: 2
      target-kv-usage: 0.7
      target-requests-per-second: 3
      target-device-usage: 0.9
      scale-up-after: 2
      scale-down-after: 60
      timezone: Europe/Oslo
      schedule: [{from: "07:45", to: "18:00", days: [mon, tue], min-replicas: 2}]
    variants:
      int8: {quantization: int8, shadow: 20}
      fp8: {kv-cache-dtype: fp8, split: 5}
