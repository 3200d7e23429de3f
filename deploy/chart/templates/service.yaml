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
  selector:
    {{- include "kubeveil.selector" . | nindent 4 }}
  # Not the admin port, which a load balancer must not publish.
  ports:
    - name: https
      port: {{ .Values.service.port }}
      targetPort: https
