image:
  # A placeholder: no image is published. Build deploy/Containerfile, push it, and name it here.
  repository: localhost/kubeveil
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Ignored while autoscaling is on.
replicas: 3

# The configuration file; see docs/configuration.md. Running pods take up a change by themselves.
# RBAC follows from it.
config:
  cache:
    # About half of the memory limit, which also has to hold fills, replies and connections.
    # It is enough for 150,000 pods in every form; see docs/performance.md.
    maxMemory: 1Gi

rbac:
  # With false, bind the ServiceAccount yourself.
  create: true
  # What the proxy may cache, as `plural.group`, besides what `config` names.
  # Reads of anything else are forwarded. "*" grants every resource, Secrets included.
  cache:
    - pods
    - services
    - nodes
    - endpointslices.discovery.k8s.io
    - deployments.apps
    - replicasets.apps
    - statefulsets.apps
    - daemonsets.apps
    - jobs.batch
  # More rules for the ClusterRole.
  extraRules: []

# Keeps the proxy's own feeds and proofs out of the apiserver's queue for other ServiceAccounts.
flowSchema:
  enabled: true
  priorityLevel: workload-high

# Has the apiserver demand the verb `initialize` of clients that bypass the proxy. Needs Kubernetes 1.30.
admissionPolicy:
  enabled: false
  # Try it with [Warn, Audit] first.
  actions: [Deny]

webhooks:
  # Routes the new pods of namespaces labelled kubeveil.io/route=true or opt-in. It always fails open.
  route:
    enabled: false
  # Applies config.initializers to creates that bypass the proxy.
  initializers:
    # By default it is on whenever there is such a rule.
    enabled: null
    # While kubeveil is down, Fail refuses those creates, and Ignore lets them skip their initializers.
    failurePolicy: Fail
    # What the controllers of your custom resources make, as `plural` or `plural.group`.
    dependents: []
  # The pods' port. Some private clusters let the apiserver reach only 10250.
  port: 9443
  # The CA of your own certificate, in PEM. By default it is read from that certificate's Secret.
  caBundle: ""

serviceAccount:
  annotations: {}

tls:
  # A Secret of type kubernetes.io/tls. By default NAME-tls, where NAME is the Service's. If there
  # is none, the chart makes a certificate.
  secretName: ""
  # Raise this by one to rotate the certificate that the chart made, and its CA.
  generation: 1
  # Has cert-manager fill that Secret.
  certManager:
    enabled: false
    # Such as {kind: ClusterIssuer, name: internal}.
    issuerRef: {}
    # Besides those of the Service.
    dnsNames: []

# Accepts client certificates from the CAs in a ConfigMap. Copy those that the apiserver accepts from
# the key client-ca-file of kube-system/extension-apiserver-authentication.
# This grants the proxy impersonation, which equals cluster-admin.
clientCA:
  configMapName: ""
  key: ca.crt

# Proves freshness from etcd. A credential for etcd equals cluster-admin.
etcd:
  servers: []
  # A Secret with ca.crt, tls.crt and tls.key.
  secretName: ""
  prefix: /registry

service:
  type: ClusterIP
  port: 443
  annotations: {}

logging:
  format: json
  level: info

shutdown:
  # How long a stopping pod serves on, while the Service forgets it.
  delaySeconds: 5
  # How long open requests then have.
  graceSeconds: 35

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 6
  targetCPUUtilizationPercentage: 70

# The first two need the Prometheus Operator's CRDs.
monitoring:
  podMonitor: false
  alerts: false
  # A ConfigMap labelled grafana_dashboard.
  dashboard: false
  # For all three, so that your Prometheus selects them.
  labels: {}

resources:
  requests:
    cpu: 250m
    memory: 512Mi
  limits:
    memory: 2Gi

# Flags for `kubeveil serve`, which override the chart's. Pods that have only IPv6 need
# ["--listen=[::]:8443", "--admin-listen=[::]:8444"], and with a webhook "--webhook-listen=[::]:9443".
extraArgs: []
podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
