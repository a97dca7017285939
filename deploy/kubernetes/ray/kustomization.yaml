apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [cluster.yaml, service.yaml, network-policy.yaml]
images:
  - name: onward
    newName: registry.example.com/onward # Where you pushed the image.
    newTag: gpu-ray
