{{- if .Values.rbac.create }}
# For the digest of the rules for derived labels. A replica needs it to notice a removed rule too.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "kubeveil.name" . }}-derived-labels
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kubeveil.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kubeveil-derived-labels]
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "kubeveil.name" . }}-derived-labels
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kubeveil.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "kubeveil.name" . }}-derived-labels
subjects:
  - kind: ServiceAccount
    name: {{ include "kubeveil.name" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
