{{/* As JSON, the section `webhooks`. An upgrade with --reuse-values may lack any part of it. */}}
{{- define "kubeveil.webhooks" -}}
{{- $defaults := dict "route" dict "initializers" (dict "failurePolicy" "Fail" "dependents" list) "port" 9443 }}
{{- $webhooks := mergeOverwrite $defaults (.Values.webhooks | default dict | deepCopy) }}
{{- if not (kindIs "bool" $webhooks.initializers.enabled) }}
  {{- $_ := set $webhooks.initializers "enabled" (not (empty .Values.config.initializers)) }}
{{- end }}
{{- toJson $webhooks }}
{{- end -}}

{{- define "kubeveil.hasWebhook" -}}
{{- $webhooks := include "kubeveil.webhooks" . | fromJson }}
{{- if or $webhooks.route.enabled $webhooks.initializers.enabled }}true{{ end }}
{{- end -}}

{{/* From (list ROOT PATH), what every webhook of this release has. */}}
{{- define "kubeveil.webhook" -}}
{{- $root := first . }}
{{- $webhooks := include "kubeveil.webhooks" $root | fromJson -}}
admissionReviewVersions: [v1]
sideEffects: None
clientConfig:
  service:
    name: {{ include "kubeveil.webhookService" $root }}
    namespace: {{ quote $root.Release.Namespace }}
    port: {{ int $webhooks.port }}
    path: {{ last . }}
  {{- if not $root.Values.tls.certManager.enabled }}
  {{- $ca := $webhooks.caBundle | default (include "kubeveil.tls" $root | fromJson).ca }}
  caBundle: {{ required "a webhook needs the Secret tls.secretName to exist, or webhooks.caBundle" $ca | b64enc }}
  {{- end }}
matchConditions:
  - name: not-kubeveil
    expression: request.userInfo.username != "system:serviceaccount:{{ $root.Release.Namespace }}:{{ include "kubeveil.name" $root }}"
  - name: not-a-review
    expression: '!(request.resource.group in ["authentication.k8s.io", "authorization.k8s.io"])'
{{- end -}}

{{/*
From (list SELECTOR DERIVED-KEYS), match expressions that select the same namespaces or more. The
apiserver knows no derived label and cannot compare numbers, so such terms are left to the webhook.
*/}}
{{- define "kubeveil.matchExpressions" -}}
{{- range regexFindAll `[^,(]+(\([^)]*\))?` (first .) -1 }}
  {{- $key := regexFind `[^!\s=<>(]+` . }}
  {{- $rest := trim . | trimPrefix $key | trim }}
  {{- $values := list }}
  {{- range regexReplaceAll `^(!=|==?|(not)?in\s*\()|\)$` $rest "" | splitList "," }}
    {{- $values = append $values (trim .) }}
  {{- end }}
  {{- if or (not $key) (has $key (last $)) }}
  {{- else if hasPrefix "!" (trim .) }}
- {key: {{ quote $key }}, operator: DoesNotExist}
  {{- else if not $rest }}
- {key: {{ quote $key }}, operator: Exists}
  {{- else if regexMatch `^(!=|notin)` $rest }}
- {key: {{ quote $key }}, operator: NotIn, values: {{ toJson $values }}}
  {{- else if regexMatch `^(=|in)` $rest }}
- {key: {{ quote $key }}, operator: In, values: {{ toJson $values }}}
  {{- end }}
{{- end }}
{{- end -}}
