{{- if .Values.admissionPolicy.enabled }}
{{- $guarded := include "kubeveil.initialized" . | fromJsonArray }}
{{- if not $guarded }}
  {{- fail "admissionPolicy.enabled needs config.initializers or config.namespaces.profiles" }}
{{- end }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "kubeveil.clusterMetadata" . | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    # It holds for the object before or after the write, so other writes cost nothing.
    objectSelector:
      matchExpressions:
        - {key: kubeveil.io/uninitialized, operator: Exists}
    # Not CREATE: a create that the proxy has marked arrives as its caller's own.
    resourceRules:
      {{- range $group, $resources := include "kubeveil.byGroup" (list . $guarded) | fromJson }}
      - apiGroups: [{{ quote $group }}]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources:
          {{- range $resources }}
          - "{{ . }}/*"
          {{- end }}
      {{- end }}
  variables:
    # A Namespace's spec holds nothing but finalizers.
    - name: free
      expression: >-
        ['metadata', 'status']
        + (request.resource.group == '' && request.resource.resource == 'namespaces' ? ['spec'] : [])
    # What controllers keep up for any object: its status, its finalizers and its owners.
    - name: isHousekeeping
      expression: >-
        object.metadata.?labels.orValue({}) == oldObject.metadata.?labels.orValue({})
        && object.metadata.?annotations.orValue({}) == oldObject.metadata.?annotations.orValue({})
        && dyn(oldObject).all(key, key in variables.free || key in dyn(object))
        && dyn(object).all(key, key in variables.free
          || (key in dyn(oldObject) && dyn(object)[key] == dyn(oldObject)[key]))
  validations:
    - expression: >-
        variables.isHousekeeping
        || authorizer.group(request.resource.group).resource(request.resource.resource)
          .namespace(request.?namespace.orValue('')).name(request.name).check('initialize').allowed()
      reason: Forbidden
      message: changing an uninitialized object, or its marks, needs the verb "initialize"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "kubeveil.clusterMetadata" . | nindent 2 }}
spec:
  policyName: {{ include "kubeveil.clusterName" . }}
  validationActions: {{ toJson .Values.admissionPolicy.actions }}
{{- end }}
