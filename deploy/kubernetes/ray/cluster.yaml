apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: onward
spec:
  rayVersion: 2.61.0
  headGroupSpec:
    rayStartParams: {}
    template:
      metadata:
        annotations:
          ray.io/overwrite-container-cmd: "true"
          prometheus.io/scrape: "true"
          prometheus.io/port: "8000"
      spec:
        terminationGracePeriodSeconds: 70
        automountServiceAccountToken: false
        enableServiceLinks: false
        securityContext: &pod-security
          runAsNonRoot: true
          runAsUser: 10001
          fsGroup: 10001
          seccompProfile: { type: RuntimeDefault }
        containers:
          # The server must run on one of Ray's nodes. This one takes no worker.
          - name: head
            image: onward
            command: [bash, -c]
            args:
              - >-
                ulimit -n 65536;
                ray start --head --port=6379 --num-cpus=0 --num-gpus=0
                --include-dashboard=false --disable-usage-stats
                && exec onward serve HuggingFaceTB/SmolLM2-1.7B-Instruct
                --host 0.0.0.0 --drain-seconds 60 --device cuda
                --ray-address 127.0.0.1:6379 --tensor-parallel-size 2 --data-parallel-size 2
            env:
              - name: ONWARD_API_KEY
                valueFrom:
                  secretKeyRef: { name: onward, key: api-key }
              - &ray-token
                name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: { name: onward, key: ray-token }
              - &hub-token
                name: HF_TOKEN
                valueFrom:
                  secretKeyRef: { name: onward, key: hf-token, optional: true }
            ports:
              - { name: gcs-server, containerPort: 6379 }
              - { name: http, containerPort: 8000 }
            resources:
              limits: { cpu: "4", memory: 8Gi }
            # KubeRay's own probes need the dashboard. And /health would wait for the workers,
            # which may be waiting for this pod to be ready.
            startupProbe:
              httpGet: &live { path: /health/live, port: http }
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 60
            readinessProbe: { httpGet: *live, timeoutSeconds: 5 }
            livenessProbe: { httpGet: *live, timeoutSeconds: 5, failureThreshold: 6 }
            securityContext: &container-security
              allowPrivilegeEscalation: false
              capabilities: { drop: [ALL] }
            volumeMounts: &mounts
              - { name: models, mountPath: /cache/models }
              - { name: kernels, mountPath: /cache/kernels }
        volumes: &volumes
          - { name: models, emptyDir: {} }
          - { name: kernels, emptyDir: {} }
  workerGroupSpecs:
    - groupName: gpus
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: { node-manager-port: "6380" }
      template:
        spec:
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext: *pod-security
          tolerations: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
          containers:
            - name: node
              image: onward
              env: [*ray-token, *hub-token]
              # KubeRay tells Ray of these.
              resources:
                limits: { nvidia.com/gpu: 2, cpu: "8", memory: 64Gi }
              readinessProbe:
                tcpSocket: &raylet { port: 6380 }
              livenessProbe: { tcpSocket: *raylet, initialDelaySeconds: 30, failureThreshold: 6 }
              securityContext: *container-security
              volumeMounts: *mounts
          volumes: *volumes
