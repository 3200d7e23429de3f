# A platform names the namespace that its pipelines run in.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: platforms.example.com
spec:
  group: example.com
  scope: Namespaced
  names: {plural: platforms, kind: Platform}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                pipelinesNamespace: {type: string}
---
# A stack reports the namespace that its pipelines still run in.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: stacks.example.com
spec:
  group: example.com
  scope: Namespaced
  names: {plural: stacks, kind: Stack}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            status:
              type: object
              properties:
                pipelinesNamespace: {type: string}
