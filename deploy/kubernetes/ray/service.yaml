apiVersion: v1
kind: Service
metadata:
  name: onward
  labels: { app.kubernetes.io/name: onward }
spec:
  selector: { ray.io/cluster: onward, ray.io/node-type: head }
  ports:
    - { name: http, port: 8000, targetPort: http }
