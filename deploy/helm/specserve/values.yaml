image: specserve  # built from deploy/Dockerfile
replicas: 1  # unless KEDA scales

# The config file of `specserve serve`.
config:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
  log-format: json
  shutdown-timeout: 60

# A Secret whose entry `api-key` requests must bring. /metrics is then opened for Prometheus.
apiKeySecret: ""

# A Secret of the type kubernetes.io/tls. The pods then speak only HTTPS, and read it when they start.
tlsSecret: ""

# For a gated or private model: a Secret with a Hugging Face token, and the entry that holds it.
hfTokenSecret: ""
hfTokenKey: token

# The engine fits its KV cache and its threads to these limits. For a GPU, add nvidia.com/gpu: 1.
resources:
  requests: {cpu: "4", memory: 12Gi}
  limits: {cpu: "4", memory: 12Gi}

# The limit of /dev/shm, which NCCL uses between GPUs. What is written there counts against the memory limit.
shmSize: 2Gi

# For downloading and loading the model.
startupSeconds: 1800

# A PersistentVolumeClaim for /cache. Without one, each pod downloads the model.
cacheClaim: ""

nodeSelector: {}
tolerations: []

serviceMonitor:
  enabled: false

keda:
  enabled: false
  prometheus: http://prometheus-operated.monitoring:9090
  minReplicas: 1
  maxReplicas: 4
  waitingPerReplica: 4
