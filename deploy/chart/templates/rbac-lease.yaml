{{- if and .Values.rbac.create (.Values.config.namespaces).profiles }}
{{- $controller := .Values.config.namespaces.controller | default dict }}
{{- $namespace := $controller.leaseNamespace | default .Release.Namespace }}
# For the Lease that elects the replica which carries out namespace profiles.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "kubeveil.clusterMetadata" . | nindent 2 }}
  namespace: {{ quote $namespace }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $controller.leaseName | default "kubeveil-namespaces" | quote }}]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "kubeveil.clusterMetadata" . | nindent 2 }}
  namespace: {{ quote $namespace }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "kubeveil.clusterName" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "kubeveil.name" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
