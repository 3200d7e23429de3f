"""A day's work for the official Python client, in the namespace that it is given."""

import sys

from kubernetes import client, config, watch

namespace = sys.argv[1]
config.load_kube_config()
core = client.CoreV1Api()
ours = f"example.com/team={namespace},app=shop"


def create(name: str) -> client.V1ConfigMap:
    metadata = client.V1ObjectMeta(name=name, labels={"app": "shop"})
    body = client.V1ConfigMap(metadata=metadata, data={"key": "old"})
    return core.create_namespaced_config_map(namespace, body)


core.create_namespace(client.V1Namespace(metadata=client.V1ObjectMeta(name=namespace)))
for name in "abc":
    created = create(name)
    assert created.metadata.annotations["initialized"] == "yes", created

first = core.list_config_map_for_all_namespaces(label_selector=ours, limit=2)
names = [item.metadata.name for item in first.items]
page = first
while page.metadata._continue:
    page = core.list_config_map_for_all_namespaces(
        label_selector=ours, limit=2, _continue=page.metadata._continue
    )
    names += [item.metadata.name for item in page.items]
assert names == ["a", "b", "c"], names

edited = core.read_namespaced_config_map("a", namespace)
assert edited.metadata.labels["example.com/team"] == namespace, edited
edited.data["key"] = "new"
core.replace_namespaced_config_map("a", namespace, edited)
try:
    core.replace_namespaced_config_map("a", namespace, edited)
    raise AssertionError("a stale update went through")
except client.ApiException as error:
    assert error.status == 409, error
core.patch_namespaced_config_map("b", namespace, {"data": {"key": "new"}})
core.delete_namespaced_config_map("c", namespace)
create("d")

expected = [("MODIFIED", "a"), ("MODIFIED", "b"), ("DELETED", "c"), ("ADDED", "d")]
events = watch.Watch().stream(
    core.list_namespaced_config_map,
    namespace,
    label_selector=ours,
    resource_version=first.metadata.resource_version,
)
for wanted in expected:
    event = next(events)
    assert (event["type"], event["object"].metadata.name) == wanted, event

core.delete_collection_namespaced_config_map(namespace, label_selector=ours)
assert core.list_namespaced_config_map(namespace, label_selector=ours).items == []
print("done")
