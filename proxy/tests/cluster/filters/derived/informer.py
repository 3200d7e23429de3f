"""Runs the official client's informer on ConfigMaps, and prints its store whenever that changes."""

import json
import logging
import sys
import time

from kubernetes import client, config
from kubernetes.informer import SharedInformer

logging.disable()
config.load_kube_config()
api = client.CoreV1Api()
informer = SharedInformer(
    api.list_config_map_for_all_namespaces, label_selector=sys.argv[1]
)
informer.start()
printed = None
while True:
    objects = json.dumps(
        api.api_client.sanitize_for_serialization(informer.cache.list())
    )
    if objects != printed:
        print(objects, flush=True)
        printed = objects
    time.sleep(0.1)
