# A namespace labelled `project: Blue` joins the project that is displayed as Blue.
namespaces:
  profiles:
    - name: project
      names: ["team-*"]
      lookups:
        project:
          resource: projects.example.com
          field: spec.displayName
          equals: "{{ namespace.metadata.labels.project }}"
          requireVerb: get
      labels:
        project-id: "{{ project.metadata.name }}"
      annotations:
        field.cattle.io/projectId: "{{ project.metadata.namespace }}:{{ project.metadata.name }}"
      objects:
        - apiVersion: rbac.authorization.k8s.io/v1
          kind: RoleBinding
          metadata: {name: project-members}
          roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: edit}
          subjects:
            - {kind: Group, name: "{{ project.spec.group }}"}
        # It lies outside the namespace, so the namespace gets kubeveil's finalizer.
        - apiVersion: v1
          kind: ConfigMap
          metadata:
            name: "member-{{ namespace.metadata.name }}"
            namespace: "{{ project.metadata.namespace }}"
          data:
            project: "{{ project.metadata.name }}"
