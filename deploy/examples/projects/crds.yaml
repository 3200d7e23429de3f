# A project, whose name is an id that differs in each cluster.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: projects.example.com
spec:
  group: example.com
  scope: Namespaced
  names: {plural: projects, kind: Project}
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
                displayName: {type: string}
                group: {type: string}
