apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: onward
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: onward }
