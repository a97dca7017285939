apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../cpu]
images:
  - name: .*/onward
    newTag: gpu
patches:
  - target: { kind: Deployment, name: onward }
    patch: |
      - op: replace
        path: /spec/template/spec/containers/0/resources/limits
        value: { nvidia.com/gpu: 1, cpu: "4", memory: 32Gi }
      - op: add
        path: /spec/template/spec/tolerations
        value: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
