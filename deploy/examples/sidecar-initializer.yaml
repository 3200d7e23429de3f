# New Deployments in namespaces labelled sidecar=enabled wait for ./sidecar-initializer.
initializers:
  - name: sidecar.example.com
    resources: [deployments.apps]
    namespaceSelector: sidecar=enabled
    timeout: 2m
