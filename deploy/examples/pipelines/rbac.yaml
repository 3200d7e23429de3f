# What the proxy's own identity needs for the profile beside this file. Bind it cluster-wide.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubeveil-pipelines
rules:
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch, create, patch]}
  - {apiGroups: [""], resources: [namespaces/finalize], verbs: [update]}
  - {apiGroups: [""], resources: [events], verbs: [get, create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
  - {apiGroups: [example.com], resources: [platforms, stacks], verbs: [list, watch]}
  - apiGroups: [""]
    resources: [serviceaccounts, configmaps]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterrolebindings]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [view]
    verbs: [bind]
