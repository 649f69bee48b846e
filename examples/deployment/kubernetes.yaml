# Two replicas on one folder, which splice 5% of conversations. docs/deploying.md explains the settings.
# Create the secret first:
#   kubectl create secret generic span-cache --from-literal=api-key=... --from-literal=admin-key=...
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: span-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Ti
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: span-cache
spec:
  replicas: 2
  selector:
    matchLabels: {app: span-cache}
  template:
    metadata:
      labels: {app: span-cache}
    spec:
      enableServiceLinks: false
      containers:
        - name: vllm
          # Built from the Dockerfile beside this file.
          image: vllm-patches
          command: [vllm, serve]
          args:
            - ibm-granite/granite-4.0-350m
            - --enable-prompt-tokens-details
            - --kv-offloading-size=64
            - >-
              --kv-transfer-config={"kv_connector_extra_config": {"spec_name": "TieringOffloadingSpec",
              "secondary_tiers": [{"type": "fs", "root_dir": "/mnt/kv"}]}}
          env:
            - {name: VLLM_PATCHES_SPAN_CACHE, value: "1"}
            - {name: VLLM_PATCHES_STRICT, value: "1"}
            - {name: VLLM_PATCHES_API_KEY_ROUTES, value: "1"}
            - {name: VLLM_V1_SPANS_ROLLOUT, value: "0.05"}
            - {name: VLLM_V1_SPANS_AUDIT, value: "0.01"}
            - {name: VLLM_V1_SPANS_ROUTES, value: "1"}
            - {name: VLLM_V1_SPANS_DISK_LIMIT, value: 800GiB}
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: span-cache, key: api-key}
            - name: VLLM_V1_SPANS_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: span-cache, key: admin-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            # Shared memory counts against this limit.
            limits: {nvidia.com/gpu: 1, memory: 96Gi}
          # The server answers only once its pins are back and any preload is stored.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: spans, mountPath: /mnt/kv}
      volumes:
        # It holds the 64 GiB of --kv-offloading-size.
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 72Gi}
        - name: spans
          persistentVolumeClaim: {claimName: span-cache}
---
apiVersion: v1
kind: Service
metadata:
  name: span-cache
spec:
  selector: {app: span-cache}
  ports:
    - {name: http, port: 8000, targetPort: http}
