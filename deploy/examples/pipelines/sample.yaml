# A platform that asks for a namespace.
apiVersion: example.com/v1
kind: Platform
metadata: {name: main, namespace: default}
spec: {pipelinesNamespace: pipelines-a}
