# Puts kubeveil beside the container `manager` of every workload labelled kubeveil.io/sidecar=true.
# List this folder under `components`. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: kubeveil-sidecar
    files: [kubeconfig=kubeconfig.yaml]
patches:
  - path: patch.yaml
    target:
      kind: Deployment|StatefulSet|DaemonSet
      labelSelector: kubeveil.io/sidecar=true
