"""Polls a cluster with the official client, as a script or a dashboard does.

Its one argument is the plan, as JSON. A wrong answer ends it with an error.
"""

import json
import sys
import time
from dataclasses import dataclass
from typing import cast

from kubernetes import client, config
from urllib3 import HTTPResponse


@dataclass
class Plan:
    """What to read, what the answers must be, and how often."""

    namespace: str
    namespace_pods: int
    app: str
    app_pods: list[str]
    team: str
    name: str
    polls: int
    seconds: float


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        sys.exit(f"{what}: got {found!r}, wanted {wanted!r}")


def names(objects: list[client.V1Pod] | list[client.V1Deployment]) -> list[str | None]:
    return [item.metadata.name if item.metadata else None for item in objects]


def poll(api: client.ApiClient, plan: Plan) -> None:
    core, apps = client.CoreV1Api(api), client.AppsV1Api(api)

    # Building models of so many pods would take the cores from the servers.
    reply = core.list_namespaced_pod(plan.namespace, _preload_content=False)
    pods = json.loads(cast(HTTPResponse, reply).data)["items"]
    expect("pods of the namespace", len(pods), plan.namespace_pods)

    app = core.list_pod_for_all_namespaces(label_selector=f"app={plan.app}")
    expect("pods of the app", names(app.items), plan.app_pods)

    selector = f"app={plan.name}"
    deployments = apps.list_namespaced_deployment(plan.team, label_selector=selector)
    expect("deployments", names(deployments.items), [plan.name])

    settings = core.read_namespaced_config_map(plan.name, plan.team)
    expect("settings", settings.data, {"app": plan.name})


def main() -> None:
    plan = Plan(**json.loads(sys.argv[1]))
    config.load_kube_config()  # type: ignore[no-untyped-call]
    api = client.ApiClient(header_name="Accept-Encoding", header_value="gzip")
    start = time.monotonic()
    for turn in range(plan.polls):
        due = start + plan.seconds * turn / plan.polls
        time.sleep(max(0.0, due - time.monotonic()))
        poll(api, plan)
    print(plan.polls)


if __name__ == "__main__":
    main()
