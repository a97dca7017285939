apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, disruption-budget.yaml]
images:
  - name: onward
    newName: registry.example.com/onward # Where you pushed the image.
    newTag: cpu
