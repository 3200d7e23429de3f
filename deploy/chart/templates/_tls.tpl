{{/* As JSON, a new CA and a serving certificate from it. The CA's key is dropped. */}}
{{- define "kubeveil.issue" -}}
{{- /* Routed pods use a name that the apiserver has too, so that they can fall back to it. */}}
{{- $names := list "kubernetes" }}
{{- range list (include "kubeveil.name" .) (include "kubeveil.ownWebhookService" .) }}
  {{- $host := printf "%s.%s" . $.Release.Namespace }}
  {{- $names = concat $names (list $host (printf "%s.svc" $host) (printf "%s.svc.cluster.local" $host)) }}
{{- end }}
{{- $ca := genCA (printf "kubeveil CA %s" (randAlphaNum 8)) 3650 }}
{{- $serving := genSignedCert "kubeveil" (list "127.0.0.1") (append $names "localhost") 3650 $ca }}
{{- toJson (dict "ca" $ca.Cert "crt" $serving.Cert "key" $serving.Key) }}
{{- end -}}

{{/*
As JSON, the files of the certificate that the chart makes. `ca.crt` holds the previous CA, the
current one and the next, so a rotation moves to a certificate that clients already trust.
*/}}
{{- define "kubeveil.generatedFiles" -}}
{{- $generation := .Values.tls.generation | default 1 | int | toString }}
{{- $files := dict }}
{{- range $key, $value := (lookup "v1" "Secret" .Release.Namespace (include "kubeveil.generatedSecret" .)).data }}
  {{- $_ := set $files $key (b64dec $value) }}
{{- end }}
{{- if not (get $files "next.key") }}
  {{- $first := include "kubeveil.issue" . | fromJson }}
  {{- $files = dict "next.crt" $first.crt "next.key" $first.key "next-ca.crt" $first.ca }}
{{- end }}
{{- if ne (get $files "generation") $generation }}
  {{- $next := include "kubeveil.issue" . | fromJson }}
  {{- $current := get $files "next-ca.crt" }}
  {{- $files = dict "generation" $generation
    "tls.crt" (get $files "next.crt") "tls.key" (get $files "next.key") "current-ca.crt" $current
    "next.crt" $next.crt "next.key" $next.key "next-ca.crt" $next.ca
    "ca.crt" (print $current $next.ca (get $files "current-ca.crt")) }}
{{- end }}
{{- toJson $files }}
{{- end -}}

{{/*
As JSON, the serving certificate: its `secret`, its `ca` if that is known, the `caFile` in that
Secret, and its `files` if the chart makes it. All templates must see the same random keys, so it is kept.
*/}}
{{- define "kubeveil.tls" -}}
{{- if not (hasKey .Values "renderedTls") }}
  {{- $tls := dict "secret" (include "kubeveil.tlsSecret" .) "caFile" "ca.crt" }}
  {{- if not .Values.tls.certManager.enabled }}
    {{- $own := dict }}
    {{- if or (not .Values.tls.secretName) (include "kubeveil.hasWebhook" .) }}
      {{- $own = (lookup "v1" "Secret" .Release.Namespace $tls.secret).data | default dict }}
    {{- end }}
    {{- if or $own .Values.tls.secretName (include "kubeveil.webhooks" . | fromJson).caBundle }}
      {{- $_ := set $tls "caFile" (and $own (not (get $own "ca.crt")) | empty | ternary "ca.crt" "tls.crt") }}
      {{- $_ := set $tls "ca" (get $own $tls.caFile | b64dec) }}
    {{- else }}
      {{- $files := include "kubeveil.generatedFiles" . | fromJson }}
      {{- $tls = merge (dict "secret" (include "kubeveil.generatedSecret" .) "ca" (get $files "ca.crt") "files" $files) $tls }}
    {{- end }}
  {{- end }}
  {{- $_ := set .Values "renderedTls" $tls }}
{{- end }}
{{- toJson .Values.renderedTls }}
{{- end -}}
