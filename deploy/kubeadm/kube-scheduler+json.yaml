# Points kube-scheduler at this node's kubeveil. It keeps its own kubeconfig and certificate.
- op: add
  path: /spec/containers/0/command/-
  value: --master=https://kubernetes:8443
- op: add
  path: /spec/hostAliases
  value:
    - {ip: 127.0.0.1, hostnames: [kubernetes]}
