apiVersion: v1
kind: ConfigMap
metadata:
  name: shop
data:
  greeting: {{ .Values.greeting }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: hook
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: hook-succeeded
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  # No kubelet would start a pod.
  replicas: 0
  selector:
    matchLabels: {app: shop}
  template:
    metadata:
      labels: {app: shop}
      annotations:
        greeting: {{ .Values.greeting }}
    spec:
      containers:
        - {name: main, image: pause}
