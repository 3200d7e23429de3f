{{- with (include "kubeveil.tls" . | fromJson).files }}
apiVersion: v1
kind: Secret
metadata:
  {{- merge (dict "name" (include "kubeveil.generatedSecret" $)) (include "kubeveil.metadata" $ | fromYaml) | toYaml | nindent 2 }}
type: kubernetes.io/tls
data:
  {{- range $name, $content := . }}
  {{ $name }}: {{ b64enc $content | quote }}
  {{- end }}
{{- end }}
