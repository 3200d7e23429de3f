# shellcheck shell=bash
# What the scenarios check of routed pods.

# From NAMESPACE NAME [JQ FILTER], a pod that does nothing, as the filter leaves it.
idle_pod() {
  kubectl -n "$1" run "$2" --image "$TOOLS_IMAGE" --dry-run=client -o json | jq "${3:-.}"
}

# From NAMESPACE NAME, starts a pod that lists pods for ever, and logs when and how that went.
start_poller() {
  # shellcheck disable=SC2016 # It is the container's shell that expands it.
  kubectl -n "$1" run "$2" --image "$TOOLS_IMAGE" --restart Never -- sh -c 'trap exit TERM; while sleep 0.5; do
    if out=$(kubectl get pods -v=8 --request-timeout=3s --server "https://$KUBERNETES_SERVICE_HOST:$KUBERNETES_SERVICE_PORT" \
      --certificate-authority /var/run/secrets/kubernetes.io/serviceaccount/ca.crt \
      --token "$(cat /var/run/secrets/kubernetes.io/serviceaccount/token)" 2>&1)
    then echo "$out" | grep -qi "cache-status: kubeveil" && echo proxy || echo apiserver
    else echo FAILED; fi
  done'
  eventually prints '^proxy$' kubectl -n "$1" logs "$2"
}

# Each reaches the proxy, or is left alone with a warning. Either way it works, and can be applied again.
pods_of_every_kind_work() {
  local name expected filter
  local token='{name: "own", projected: {sources: [{serviceAccountToken: {path: "token"}},
    {configMap: {name: "kube-root-ca.crt"}}, {downwardAPI: {items: [{path: "namespace", fieldRef: {fieldPath: "metadata.namespace"}}]}}]}}'
  kubectl -n shop create configmap address --from-literal KUBERNETES_SERVICE_HOST=10.96.0.1
  while IFS='|' read -r name expected filter; do
    idle_pod shop "$name" "def main: .spec.containers[0]; def token: $token; $filter" >pod.json
    kubectl apply -f pod.json 2>warnings
    kubectl wait -n shop --for condition=Ready pod "$name" --timeout 2m
    if [[ $expected == routed ]]; then
      diff /dev/null warnings
      prints 'Cache-Status: kubeveil' kubectl -n shop exec "$name" -- kubectl get pods -v=8 >/dev/null
      expected='yes, to kubernetes:443'
    else
      prints "did not route.*$expected" cat warnings
    fi
    [[ $name == no-token ]] || prints watcher kubectl -n shop exec "$name" -- kubectl get pods >/dev/null
    prints " $name .*$expected" kubeveil routes
    kubectl apply -f pod.json
    kubectl apply --server-side --force-conflicts -f pod.json
    kubectl -n shop delete pod "$name" --wait=false
  done <<'END'
usual|routed|(main.env = [{name: "A", value: "a"}]) | .spec.hostAliases = [{ip: "10.0.0.1", hostnames: ["db"]}]
on-host|routed|.spec.hostNetwork = true
few-dots|routed|.spec.dnsConfig.options = [{name: "ndots", value: "2"}]
outside-proxy|HTTPS proxy|main.env = [{name: "HTTPS_PROXY", value: "http://127.0.0.1:1"}, {name: "NO_PROXY", value: "10.96.0.0/12"}]
env-from|envFrom|main.envFrom = [{configMapRef: {name: "address"}}]
no-token|no ServiceAccount token|.spec.automountServiceAccountToken = false
own-token|applied again|.spec.volumes = [token] | main.volumeMounts = [{name: "own", mountPath: "/var/run/secrets/kubernetes.io/serviceaccount"}]
END
}

# From SECONDS WHO, fails unless the poller's newest line names that server in time.
poller_reaches() {
  local start=$SECONDS
  eventually prints "^$2\$" kubectl -n shop logs poller --tail 1
  echo "The pod reached the $2 after $((SECONDS - start)) s"
  ((SECONDS - start <= $1))
}

no_replica_is_ready() {
  ! kubectl -n kubeveil get pods -o 'jsonpath={..containerStatuses[*].ready}' | grep -q true
}

routed_pods_fall_back() {
  local replicas
  start_poller shop poller
  kubectl -n kubeveil scale deployment kubeveil --replicas 0
  eventually no_replica_is_ready
  poller_reaches 10 apiserver
  kubectl -n kubeveil scale deployment kubeveil --replicas 3
  kubectl -n kubeveil rollout status deployment kubeveil --timeout 3m
  poller_reaches 10 proxy

  read -ra replicas < <(pidof kubeveil)
  kill -STOP "${replicas[@]}"
  eventually no_replica_is_ready
  poller_reaches 10 apiserver
  kill -KILL "${replicas[@]}"
  poller_reaches 60 proxy

  helm upgrade kubeveil deploy/chart --namespace kubeveil --reset-then-reuse-values --wait \
    --set-json 'config.derivedLabels=[{"resources": ["pods"], "key": "example.com/node", "field": "spec.nodeName"}]'
  eventually prints NotFound kubectl -n kubeveil get endpointslice kubeveil-apiserver
  kubectl -n shop delete pod poller --grace-period 1
}

# Follows the guide for an incident, in which the pod of the first guide lists Secrets.
a_flood_is_held() {
  kubectl -n shop create role secrets --verb list --resource secrets
  kubectl -n shop create rolebinding secrets --role secrets --serviceaccount shop:default
  kubectl -n shop run flood --image "$TOOLS_IMAGE" -- sh -c 'while true; do kubectl get secrets; done'
  eventually prints '"name":"list-secrets-shop-default"' follow guides/incident.md "Find the caller"
  blocks guides/incident.md yaml "Hold it" >limit.yaml
  follow guides/incident.md "Hold it"
  eventually prints '^[1-9][0-9]* +forwarded/list-secrets-shop-default' \
    sh -c 'kubectl -n kubeveil get pods -o name | xargs -I{} kubectl -n kubeveil exec {} -- kubeveil status'
  follow guides/incident.md "See that it worked"
  kubectl -n shop delete pod flood --grace-period 1
}

# A pod that the earlier release has routed works through the upgrade. Two rotations give new pods a way back.
scenario_routed_upgrade() {
  helm install kubeveil "$CACHE/$EARLIER_RELEASE/deploy/chart" --namespace kubeveil --create-namespace --wait \
    --set image.tag="$EARLIER_RELEASE" --set webhooks.route.enabled=true
  kubectl create namespace early
  kubectl label namespace early kubeveil.io/route=true
  kubectl -n early create rolebinding view --clusterrole view --serviceaccount early:default
  eventually prints KUBERNETES_SERVICE_HOST kubectl -n early run probe --image "$TOOLS_IMAGE" --dry-run=server -o yaml
  start_poller early before

  follow deployment.md Upgrades
  eventually prints '^0$' sh -c "kubectl -n kubeveil get pods -o yaml | grep -c 'image: .*:$EARLIER_RELEASE'"
  # The certificate that was kept lacks the apiserver's name.
  start_poller early after
  prints ' before .*yes, to kubeveil.kubeveil.svc:443' kubeveil routes
  prints ' after .*yes, to kubeveil.kubeveil.svc:443' kubeveil routes
  helm upgrade kubeveil deploy/chart --namespace kubeveil --reset-then-reuse-values --wait --set tls.generation=2
  kubectl -n kubeveil rollout restart deployment kubeveil
  kubectl -n kubeveil rollout status deployment kubeveil --timeout 3m
  for pod in before after; do
    prints '^proxy$' kubectl -n early logs "$pod" --tail 1
    diff /dev/null <(kubectl -n early logs "$pod" | grep -v '^proxy$')
  done
  kubectl -n early delete pod before after --grace-period 1
  helm upgrade kubeveil deploy/chart --namespace kubeveil --reset-then-reuse-values --wait --set tls.generation=3
  eventually prints 'value: kubernetes$' kubectl -n early run probe --image "$TOOLS_IMAGE" --dry-run=server -o yaml
  helm uninstall kubeveil --namespace kubeveil --wait
  kubectl delete namespace early --wait=false
}
