apiVersion: v1
kind: Service
metadata:
  {{- include "kubeveil.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  {{- if not (has (dig "cache" "maxStaleness" "0s" .Values.config | toString) (list "0" "0s")) }}
  # A bounded read sees only the writes that went through the same replica.
  sessionAffinity: ClientIP
  {{- end }}
  selector:
    {{- include "kubeveil.selector" . | nindent 4 }}
  # Not the admin port, which a load balancer must not publish.
  ports:
    - name: https
      port: {{ .Values.service.port }}
      targetPort: https
{{- if include "kubeveil.hasWebhook" . }}
{{- if ne .Values.service.type "ClusterIP" }}
---
apiVersion: v1
kind: Service
metadata:
  {{- merge (dict "name" (include "kubeveil.webhookService" .)) (include "kubeveil.metadata" . | fromYaml) | toYaml | nindent 2 }}
spec:
  selector:
    {{- include "kubeveil.selector" . | nindent 4 }}
  ports:
{{- end }}
    - name: webhook
      port: {{ int (include "kubeveil.webhooks" . | fromJson).port }}
      targetPort: webhook
{{- end }}
