{{/* From a list of `plural`, `plural.group` or `*` to JSON: the plurals of each group. */}}
{{- define "kubeveil.byGroup" -}}
{{- $groups := dict }}
{{- range . }}
  {{- $parts := lower . | splitList "." }}
  {{- $group := eq . "*" | ternary "*" (rest $parts | join ".") }}
  {{- $_ := set $groups $group (append (get $groups $group | default list) (first $parts) | uniq | sortAlpha) }}
{{- end }}
{{- toJson $groups }}
{{- end -}}

{{/* RBAC rules from (list VERBS RESOURCES): one for each group, as a rule grants every pair. */}}
{{- define "kubeveil.rules" -}}
{{- range $group, $resources := include "kubeveil.byGroup" (last .) | fromJson }}
- apiGroups: [{{ quote $group }}]
  resources: {{ toJson $resources }}
  verbs: {{ first $ | splitList " " | toJson }}
{{- end }}
{{- end -}}

{{/* As JSON, the resources whose objects can be pending. */}}
{{- define "kubeveil.initialized" -}}
{{- $resources := list }}
{{- range .Values.config.initializers }}
  {{- $resources = concat $resources .resources }}
{{- end }}
{{- if dig "namespaces" "profiles" list .Values.config }}
  {{- $resources = append $resources "namespaces" }}
{{- end }}
{{- toJson $resources }}
{{- end -}}
