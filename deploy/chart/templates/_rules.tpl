{{/*
RBAC rules from (list VERBS RESOURCES), where a resource is `plural`, `plural.group` or `*`.
There is one rule for each group, since a rule grants every pair of its groups and resources.
*/}}
{{- define "kubeveil.rules" -}}
{{- $groups := dict }}
{{- range last . }}
  {{- $parts := lower . | splitList "." }}
  {{- $group := eq . "*" | ternary "*" (rest $parts | join ".") }}
  {{- $_ := set $groups $group (append (get $groups $group | default list) (first $parts)) }}
{{- end }}
{{- range $group, $resources := $groups }}
- apiGroups: [{{ quote $group }}]
  resources: {{ uniq $resources | sortAlpha | toJson }}
  verbs: {{ first $ | splitList " " | toJson }}
{{- end }}
{{- end -}}
