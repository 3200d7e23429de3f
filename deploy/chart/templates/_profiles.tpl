{{/* The resource of a manifest, by the usual English plural of its kind. */}}
{{- define "kubeveil.resourceOf" -}}
{{- $plural := printf "%ss" (lower .kind) }}
{{- $plural = regexReplaceAll "^endpointss$" $plural "endpoints" }}
{{- $plural = regexReplaceAll "(s|x|z|ch|sh)s$" $plural "${1}es" }}
{{- $plural = regexReplaceAll "([^aeiou])ys$" $plural "${1}ies" }}
{{- splitList "/" .apiVersion | initial | concat (list $plural) | join "." }}
{{- end -}}

{{/* From (list VERB KIND NAME): VERB on that role, or on all of its kind if NAME is a template. */}}
{{- define "kubeveil.roleRule" -}}
{{- $name := last . }}
- apiGroups: [rbac.authorization.k8s.io]
  resources: [{{ index . 1 | lower }}s]
  verbs: [{{ first . }}]
  {{- if not (contains "{" $name) }}
  resourceNames: [{{ quote $name }}]
  {{- end }}
{{- end -}}

{{/* From (list ROOT PROFILE), the rules that one namespace profile needs. */}}
{{- define "kubeveil.profileRules" -}}
{{- $root := first . }}
{{- with last . }}
{{- range .lookups }}
  {{- include "kubeveil.rules" (list $root "get list" (list .resource)) }}
{{- end }}
{{- range compact (list .requestedBy .keepWhile) }}
  {{- include "kubeveil.rules" (list $root "list watch" (list .resource)) }}
{{- end }}
{{- if .requestedBy }}
  {{- include "kubeveil.rules" (list $root "create" (list "namespaces")) }}
{{- end }}
{{- if or .objects .purge }}
  {{- include "kubeveil.rules" (list $root "update" (list "namespaces/finalize")) }}
{{- end }}
{{- include "kubeveil.rules" (list $root "list deletecollection" (.purge | default list)) }}
{{- range .objects }}
  {{- include "kubeveil.rules" (list $root "get list watch create patch delete" (list (include "kubeveil.resourceOf" .))) }}
  {{- if hasPrefix "rbac.authorization.k8s.io/" .apiVersion }}
    {{- if .roleRef }}
      {{- include "kubeveil.roleRule" (list "bind" .roleRef.kind .roleRef.name) }}
    {{- else }}
      {{- include "kubeveil.roleRule" (list "escalate" .kind .metadata.name) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
{{- end -}}
