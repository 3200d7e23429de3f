# The namespace that a Platform names gets the RBAC of its pipelines, and loses it when the name
# moves on and no Stack runs there any more.
namespaces:
  profiles:
    - name: pipelines
      names: ["pipelines-*"]
      requestedBy: {resource: platforms.example.com, field: spec.pipelinesNamespace}
      keepWhile: {resource: stacks.example.com, field: status.pipelinesNamespace}
      objects:
        - apiVersion: v1
          kind: ServiceAccount
          metadata: {name: runner}
        - apiVersion: rbac.authorization.k8s.io/v1
          kind: ClusterRoleBinding
          metadata: {name: "runner-{{ namespace.metadata.name }}"}
          roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: view}
          subjects:
            - {kind: ServiceAccount, name: runner, namespace: "{{ namespace.metadata.name }}"}
        # Its name stays when the field moves, so it follows the Platform and is not deleted.
        - apiVersion: v1
          kind: ConfigMap
          metadata:
            name: "{{ requester.metadata.name }}"
            namespace: "{{ requester.metadata.namespace }}"
          data:
            pipelinesNamespace: "{{ namespace.metadata.name }}"
