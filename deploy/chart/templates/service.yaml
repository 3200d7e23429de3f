{{- $isBounded := not (has (dig "cache" "maxStaleness" "0s" .Values.config | toString) (list "0" "0s")) }}
{{- if and (include "kubeveil.webhooks" . | fromJson).route.enabled (ne (include "kubeveil.routeService" .) (include "kubeveil.name" .)) }}
apiVersion: v1
kind: Service
metadata:
  {{- merge (dict "name" (include "kubeveil.routeService" .)) (include "kubeveil.metadata" . | fromYaml) | toYaml | nindent 2 }}
spec:
  {{- if $isBounded }}
  sessionAffinity: ClientIP
  {{- end }}
  selector:
    {{- include "kubeveil.selector" . | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
---
{{- end }}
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
  {{- if $isBounded }}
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
