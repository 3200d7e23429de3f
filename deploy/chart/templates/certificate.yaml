{{- if .Values.tls.certManager.enabled }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "kubeveil.metadata" . | nindent 2 }}
spec:
  secretName: {{ include "kubeveil.tlsSecret" . | quote }}
  issuerRef:
    {{- $_ := required "tls.certManager.issuerRef.name must name an issuer" .Values.tls.certManager.issuerRef.name }}
    {{- toYaml .Values.tls.certManager.issuerRef | nindent 4 }}
  usages: [digital signature, key encipherment, server auth]
  dnsNames:
    - {{ include "kubeveil.name" . }}.{{ .Release.Namespace }}
    - {{ include "kubeveil.name" . }}.{{ .Release.Namespace }}.svc
    {{- if and (include "kubeveil.hasWebhook" .) (ne .Values.service.type "ClusterIP") }}
    - {{ include "kubeveil.webhookService" . }}.{{ .Release.Namespace }}.svc
    {{- end }}
    {{- if (include "kubeveil.webhooks" . | fromJson).route.enabled }}
    - kubernetes
    {{- end }}
    {{- range .Values.tls.certManager.dnsNames }}
    - {{ quote . }}
    {{- end }}
{{- end }}
