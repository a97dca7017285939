apiVersion: v1
kind: Service
metadata:
  name: onward
  labels: { app.kubernetes.io/name: onward }
spec:
  selector: { app.kubernetes.io/name: onward }
  ports:
    - { name: http, port: 8000, targetPort: http }
