# kubeadm copies the host's HTTPS_PROXY into this pod, and Go would send the name `kubernetes` through it.
# This replaces the host's NO_PROXY. If kube-scheduler needs that proxy for anything, put the host's list in place of *.
spec:
  containers:
    - name: kube-scheduler
      env:
        - {name: NO_PROXY, value: "kubernetes,*"}
