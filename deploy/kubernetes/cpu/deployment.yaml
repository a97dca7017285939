apiVersion: apps/v1
kind: Deployment
metadata:
  name: onward
spec:
  replicas: 2
  progressDeadlineSeconds: 2400
  strategy:
    # A new pod may need the machine or the GPU that an old one holds.
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  selector:
    matchLabels: { app.kubernetes.io/name: onward }
  template:
    metadata:
      labels: { app.kubernetes.io/name: onward }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # The preStop pause, then --drain-seconds, then time to exit.
      terminationGracePeriodSeconds: 80
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: onward
          image: onward
          args: [HuggingFaceTB/SmolLM2-360M-Instruct, --drain-seconds, "60"]
          env:
            - name: ONWARD_API_KEY
              valueFrom:
                secretKeyRef: { name: onward, key: api-key }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: onward, key: hf-token, optional: true }
          ports:
            - { name: http, containerPort: 8000 }
          # Threads and the KV cache follow these limits.
          resources:
            limits: { cpu: "4", memory: 8Gi }
          # Half an hour to download the model and compile the kernels.
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 360
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          # /health would get a recovering server killed, and its open streams with it.
          livenessProbe:
            httpGet: { path: /health/live, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Requests keep coming until every proxy has heard that the pod is leaving.
            preStop:
              exec: { command: [sleep, "10"] }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /cache/models }
            - { name: kernels, mountPath: /cache/kernels }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: models, emptyDir: {} }
        - { name: kernels, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
