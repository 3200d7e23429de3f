# shellcheck shell=bash
# One kubeadm node on a network of its own, with no init system.

NODE_IP=10.244.0.1

# Repeats a command until it succeeds, for two minutes at most, or for PATIENCE seconds.
eventually() {
  local deadline=$((SECONDS + ${PATIENCE:-120})) output
  until output=$("$@" 2>&1); do
    ((SECONDS < deadline)) || { echo "gave up waiting for: $*"$'\n'"$output" >&2; return 1; }
    sleep 1
  done
}

prepare_kernel() {
  local target type options setting
  mount -t sysfs -o ro sysfs /sys
  grep -q '^/sys/fs/cgroup ' /run/cgroups || mount -t tmpfs tmpfs /sys/fs/cgroup
  while read -r target type options; do
    mkdir -p "$target"
    mount -t "$type" -o "$options" cgroup "$target"
  done </run/cgroups

  # Only the network's parameters are the node's own. The kubelet finds the others as it wants them.
  mount --bind /proc/sys/net /proc/sys/net
  mount --rbind /proc/sys /proc/sys
  mount -o remount,bind,ro /proc/sys
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    target=$(mktemp -p /run)
    echo "${setting#*=}" >"$target"
    [[ ! -e /proc/sys/${setting%=*} ]] || mount --bind "$target" "/proc/sys/${setting%=*}"
  done
  mount --make-rshared /

  hostname node
  printf '127.0.0.1 localhost\n%s node\n' "$NODE_IP" >/etc/hosts
  echo "nameserver 127.0.0.1" >/etc/resolv.conf
  ip link set lo up
  ip link add cni0 type bridge
  ip address add "$NODE_IP/24" dev cni0
  ip link set cni0 up
  ip route add default dev cni0
  echo 1 >/proc/sys/net/ipv4/ip_forward
  mkdir -p /var/log/node
}

start_containerd() {
  mkdir -p /etc/cni/net.d
  cat >/etc/cni/net.d/10-bridge.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}
}]}
END
  cat >/etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:local"
restrict_oom_score_adj = true
disable_hugetlb_controller = true
cni.bin_dir = "/usr/lib/cni"
END
  containerd &>/var/log/node/containerd.log &
  eventually ctr version
}

# What `systemctl restart kubelet` does on other machines, and all that the manual asks of systemd.
install_systemctl() {
  cat >/usr/local/bin/systemctl <<END
#!/usr/bin/env bash
[[ "\$*" == "restart kubelet" ]] || exit 1
[[ ! -e /run/kubelet.pid ]] || kill "\$(cat /run/kubelet.pid)"
(
  flock 9
  echo \$BASHPID >/run/kubelet.pid
  exec kubelet --config=/var/lib/kubelet/config.yaml --kubeconfig=/etc/kubernetes/kubelet.conf --node-ip=$NODE_IP
) 9>/run/kubelet.lock &>>/var/log/node/kubelet.log </dev/null &
END
  chmod +x /usr/local/bin/systemctl
}

start_kubernetes() {
  mkdir -p /run/patches
  # The etcd of conda-forge is older than the paths that kubeadm probes.
  echo '{"spec": {"containers": [{"name": "etcd", "livenessProbe": null, "readinessProbe": null, "startupProbe": null}]}}' \
    >/run/patches/etcd.json
  cat >/run/kubeadm.yaml <<END
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: $NODE_IP}
nodeRegistration: {taints: [], criSocket: "unix:///run/containerd/containerd.sock"}
patches: {directory: /run/patches}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v$KUBERNETES_VERSION
imageRepository: localhost
etcd: {local: {imageTag: 3.4.16}}
dns: {imageTag: local}
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: cgroupfs
failSwapOn: false
oomScoreAdj: 0
fileCheckFrequency: 2s
syncFrequency: 10s
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: 0%, imagefs.available: 0%}
END
  install_systemctl
  export KUBECONFIG=/etc/kubernetes/admin.conf
  phase() { kubeadm init phase "$@" --config /run/kubeadm.yaml &>>/var/log/node/kubeadm.log; }
  phase certs all
  phase kubeconfig all
  phase etcd local
  phase control-plane all
  PATH=$TOOLS/bin phase kubelet-start
  systemctl restart kubelet
  eventually kubectl --kubeconfig /etc/kubernetes/super-admin.conf get node node
  phase upload-config all
  phase addon coredns
  kube-proxy --kubeconfig="$KUBECONFIG" --conntrack-max-per-core=0 --oom-score-adj=0 &>/var/log/node/kube-proxy.log &
  # Nothing lies outside the cluster to which it could forward a name.
  kubectl -n kube-system patch configmap coredns \
    --patch '{"data": {"Corefile": ".:53 {\nhealth\nready\nkubernetes cluster.local\n}"}}'
  kubectl -n kube-system scale deployment coredns --replicas=1
  kubectl -n kube-system rollout restart deployment coredns
  kubectl -n kube-system rollout status deployment coredns --timeout=3m
}
