# `specserve deploy` on a KubeRay cluster. The front is a container of the head pod, and replicas run on the workers.
# It needs the Secret specserve, with api-key and admin-key, and the claim specserve-models, which all pods can write.
apiVersion: v1
kind: ConfigMap
metadata:
  name: specserve
data:
  deploy.yaml: |
    version: 1
    log-format: json
    models:
      chat:
        model: HuggingFaceTB/SmolLM2-1.7B-Instruct
        threads: 4
        autoscaling: {min-replicas: 1, max-replicas: 4}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: specserve
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      metadata:
        labels: {specserve/role: front}
      spec:
        securityContext: {fsGroup: 1000}
        terminationGracePeriodSeconds: 30
        containers:
          - name: ray-head
            image: specserve
            resources:
              limits: {cpu: "2", memory: 4Gi}
            volumeMounts:
              - {name: models, mountPath: /cache}
              - {name: ray-logs, mountPath: /tmp/ray}
            lifecycle:
              preStop:  # the front drains first
                exec: {command: [sleep, "15"]}
          - name: front
            image: specserve
            args: [deploy, /etc/specserve/deploy.yaml, --address, "127.0.0.1:6379", --host, 0.0.0.0, --state, /cache/state.json]
            env:
              - name: SPECSERVE_API_KEY
                valueFrom:
                  secretKeyRef: {name: specserve, key: api-key}
              - name: SPECSERVE_ADMIN_KEY
                valueFrom:
                  secretKeyRef: {name: specserve, key: admin-key}
            resources:
              limits: {cpu: "2", memory: 4Gi}
            readinessProbe:
              httpGet: {path: /ready, port: 8000}
            volumeMounts:
              - {name: config, mountPath: /etc/specserve}
              - {name: models, mountPath: /cache}
              - {name: ray-logs, mountPath: /tmp/ray}  # the sockets of the head's raylet are here
        volumes:
          - name: config
            configMap: {name: specserve}
          - name: models
            persistentVolumeClaim: {claimName: specserve-models}
          - name: ray-logs
            emptyDir: {}
  workerGroupSpecs:
    - groupName: replicas
      minReplicas: 1
      maxReplicas: 6  # with room for a canary
      rayStartParams: {}
      template:
        spec:
          securityContext: {fsGroup: 1000}
          containers:
            - name: ray-worker
              image: specserve
              resources:
                limits: {cpu: "4", memory: 12Gi}
              volumeMounts:
                - {name: models, mountPath: /cache}
          volumes:
            - name: models
              persistentVolumeClaim: {claimName: specserve-models}
---
apiVersion: v1
kind: Service
metadata:
  name: specserve-api
spec:
  selector: {specserve/role: front}
  ports:
    - {name: http, port: 8000}
