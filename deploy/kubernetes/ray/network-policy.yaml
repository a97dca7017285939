# Ray's traffic and the collectives' is not encrypted, and the collectives admit anyone.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: onward-ray
spec:
  podSelector:
    matchLabels: { ray.io/cluster: onward }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { ray.io/cluster: onward }
    - ports:
        - { port: http }
