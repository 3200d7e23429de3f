# A project, and a namespace that joins it. Apply this through the proxy.
apiVersion: example.com/v1
kind: Project
metadata: {name: p-8v8fr, namespace: default}
spec: {displayName: Blue, group: blue-team}
---
apiVersion: v1
kind: Namespace
metadata:
  name: team-a
  labels: {project: Blue}
