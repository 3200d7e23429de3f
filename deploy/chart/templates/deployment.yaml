{{- $tls := include "kubeveil.tls" . | fromJson }}
{{- $webhookPort := and (include "kubeveil.hasWebhook" .) (int (include "kubeveil.webhooks" . | fromJson).port) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kubeveil.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  selector:
    matchLabels:
      {{- include "kubeveil.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "kubeveil.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "kubeveil.name" . }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.shutdown.delaySeconds .Values.shutdown.graceSeconds 5 }}
      {{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "kubeveil.selector" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: kubeveil
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --listen=0.0.0.0:8443
            - --admin-listen=0.0.0.0:8444
            {{- with $webhookPort }}
            - --webhook-listen=0.0.0.0:{{ . }}
            {{- end }}
            - --config=/etc/kubeveil/config/config.yaml
            - --tls-cert-file=/etc/kubeveil/tls/tls.crt
            - --tls-private-key-file=/etc/kubeveil/tls/tls.key
            - --logging-format={{ .Values.logging.format }}
            - {{ printf "--log-level=%s" .Values.logging.level | quote }}
            - --shutdown-delay-duration={{ .Values.shutdown.delaySeconds }}s
            - --shutdown-grace-period={{ .Values.shutdown.graceSeconds }}s
            {{- if .Values.clientCA.configMapName }}
            - --client-ca-file=/etc/kubeveil/client-ca/{{ .Values.clientCA.key }}
            {{- end }}
            {{- if .Values.etcd.servers }}
            - {{ printf "--etcd-servers=%s" (join "," .Values.etcd.servers) | quote }}
            - {{ printf "--etcd-prefix=%s" .Values.etcd.prefix | quote }}
            {{- if .Values.etcd.secretName }}
            - --etcd-cafile=/etc/kubeveil/etcd/ca.crt
            - --etcd-certfile=/etc/kubeveil/etcd/tls.crt
            - --etcd-keyfile=/etc/kubeveil/etcd/tls.key
            {{- end }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: https, containerPort: 8443}
            - {name: admin, containerPort: 8444}
            {{- with $webhookPort }}
            - {name: webhook, containerPort: {{ . }}}
            {{- end }}
          livenessProbe:
            httpGet: {path: /livez, port: admin}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          # Whole folders: the kubelet does not update a file that is mounted by subPath.
          volumeMounts:
            - {name: config, mountPath: /etc/kubeveil/config, readOnly: true}
            - {name: tls, mountPath: /etc/kubeveil/tls, readOnly: true}
            {{- if .Values.clientCA.configMapName }}
            - {name: client-ca, mountPath: /etc/kubeveil/client-ca, readOnly: true}
            {{- end }}
            {{- if .Values.etcd.secretName }}
            - {name: etcd, mountPath: /etc/kubeveil/etcd, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ include "kubeveil.name" . }}
        - name: tls
          {{- if and $tls.files (not $webhookPort) }}
          # Your own Secret wins, even if it is created after the install or Helm cannot look it up.
          projected:
            sources:
              - secret: {name: {{ quote $tls.secret }}}
              - secret: {name: {{ include "kubeveil.tlsSecret" . | quote }}, optional: true}
          {{- else }}
          secret:
            secretName: {{ quote $tls.secret }}
          {{- end }}
        {{- with .Values.clientCA.configMapName }}
        - name: client-ca
          configMap:
            name: {{ quote . }}
        {{- end }}
        {{- with .Values.etcd.secretName }}
        - name: etcd
          secret:
            secretName: {{ quote . }}
        {{- end }}
