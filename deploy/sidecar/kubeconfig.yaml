# The controller calls the sidecar with the pod's own token, so either can restart alone.
apiVersion: v1
kind: Config
current-context: kubeveil
contexts:
  - name: kubeveil
    context: {cluster: kubeveil, user: pod}
clusters:
  - name: kubeveil
    cluster:
      server: https://127.0.0.1:7443
      certificate-authority: /var/run/kubeveil/serving-127.0.0.1.crt
users:
  - name: pod
    user:
      tokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token
