{{- define "kubeveil.name" -}}
{{- ternary .Release.Name (printf "%s-kubeveil" .Release.Name) (contains "kubeveil" .Release.Name) | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{/* For objects outside any namespace, which two releases of one name must not share. */}}
{{- define "kubeveil.clusterName" -}}
{{- include "kubeveil.name" . }}.{{ .Release.Namespace -}}
{{- end -}}

{{- define "kubeveil.tlsSecret" -}}
{{- .Values.tls.secretName | default (printf "%s-tls" (include "kubeveil.name" .)) -}}
{{- end -}}

{{- define "kubeveil.generatedSecret" -}}
{{- include "kubeveil.name" . }}-generated-tls
{{- end -}}

{{- define "kubeveil.ownWebhookService" -}}
{{- include "kubeveil.name" . | trunc 55 | trimSuffix "-" }}-webhook
{{- end -}}

{{/* A load balancer must not publish the webhooks, so beside one they get a Service of their own. */}}
{{- define "kubeveil.webhookService" -}}
{{- include (eq .Values.service.type "ClusterIP" | ternary "kubeveil.name" "kubeveil.ownWebhookService") . -}}
{{- end -}}

{{/*
The Service of routed pods. It has the port 443, which some programs take for granted, and no load
balancer, which would publish the apiserver while no replica is ready.
*/}}
{{- define "kubeveil.routeService" -}}
{{- if and (eq .Values.service.type "ClusterIP") (eq (int .Values.service.port) 443) -}}
  {{- include "kubeveil.name" . -}}
{{- else -}}
  {{- include "kubeveil.name" . | trunc 57 | trimSuffix "-" }}-route
{{- end -}}
{{- end -}}

{{- define "kubeveil.selector" -}}
app.kubernetes.io/name: kubeveil
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "kubeveil.labels" -}}
{{ include "kubeveil.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Labels come last, so that a template can add its own. */}}
{{- define "kubeveil.metadata" -}}
name: {{ include "kubeveil.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "kubeveil.labels" . | nindent 2 }}
{{- end -}}

{{- define "kubeveil.clusterMetadata" -}}
name: {{ include "kubeveil.clusterName" . }}
labels:
  {{- include "kubeveil.labels" . | nindent 2 }}
{{- end -}}
