{{- if .Values.rbac.create }}
# This grants nothing, since the Role does not exist. RBAC reports that in a rules review, and the
# place of that error shows whether a webhook authorizer comes before RBAC.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kubeveil-authorizer-order
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kubeveil.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: kubeveil-authorizer-order
subjects:
  - kind: ServiceAccount
    name: {{ include "kubeveil.name" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
