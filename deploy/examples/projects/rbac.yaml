# What the proxy's own identity needs for the profile beside this file. Bind it cluster-wide.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubeveil-projects
rules:
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [namespaces/finalize], verbs: [update]}
  - {apiGroups: [""], resources: [events], verbs: [get, create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
  - {apiGroups: [example.com], resources: [projects], verbs: [get, list]}
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [edit]
    verbs: [bind]
