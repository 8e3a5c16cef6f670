"""Give the DaemonSet a new pod, and wait until every node is ready with it.

The arguments are the service account's folder, and the pod's spec as JSON.
"""

import json
import os
import ssl
import sys
import time
from http import HTTPStatus
from http.client import HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any

ACCOUNT, SPEC = Path(sys.argv[1]), json.loads(sys.argv[2])
NAMESPACE = (ACCOUNT / "namespace").read_text()
DAEMON_SET = f"/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets/corelet"
PODS = f"/api/v1/namespaces/{NAMESPACE}/pods?labelSelector=app.kubernetes.io/name=corelet"
CHANGES = [
    {"op": "replace", "path": "/spec/template/spec", "value": SPEC},
    {"op": "replace", "path": "/spec/updateStrategy/rollingUpdate/maxUnavailable", "value": "100%"},
]


def call(method: str, path: str, body: object = None) -> Any:
    trust = ssl.create_default_context(cafile=ACCOUNT / "ca.crt")
    trust.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Older clusters' authorities fail it.
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    headers = {
        "Authorization": f"Bearer {(ACCOUNT / 'token').read_text()}",
        "Content-Type": "application/json-patch+json",
    }
    connection = HTTPSConnection(host, int(port), context=trust, timeout=30)
    connection.request(method, path, json.dumps(body) if body else None, headers)
    with connection.getresponse() as reply:
        if reply.status == HTTPStatus.NOT_FOUND:
            print("There is no DaemonSet, so there is nothing to undo.")
            sys.exit()
        if reply.status != HTTPStatus.OK:
            raise HTTPException(reply.read().decode())
        return json.load(reply)


def is_rolled_out(daemon_set: Any) -> bool:
    status = daemon_set["status"]
    counts = ("desiredNumberScheduled", "updatedNumberScheduled", "numberReady")
    is_current = status.get("observedGeneration") == daemon_set["metadata"]["generation"]
    return is_current and len({status.get(count, 0) for count in counts}) == 1


def unfinished_nodes(former_spec: object) -> list[str]:
    """If one has failed twice, bring corelet back and exit: most remedies need its daemon."""
    names = []
    for pod in call("GET", PODS)["items"]:
        node = pod["spec"].get("nodeName", "(not scheduled)")
        steps = {each["name"]: each for each in pod["status"].get("initContainerStatuses", ())}
        step = steps.get(SPEC["initContainers"][0]["name"], {})
        if step.get("ready"):
            continue
        if step.get("restartCount", 0) > 1 and (end := step["lastState"].get("terminated")):
            call("PATCH", DAEMON_SET, [{"op": "replace", "path": "/spec", "value": former_spec}])
            cause = end.get("message", end["reason"])
            sys.exit(f"{node} was not handed back, so corelet returns to every node:\n{cause}")
        names.append(node)
    return sorted(names)


said, former = "", None
while True:
    try:
        former = former or call("GET", DAEMON_SET)["spec"]
        # The same patch again changes nothing, and is answered with the present status.
        if is_rolled_out(call("PATCH", DAEMON_SET, CHANGES)):
            break
        news = f"Waiting for these nodes: {', '.join(unfinished_nodes(former))}"
    except (OSError, HTTPException) as error:
        news = f"Waiting for the API server: {error}"
    if news != said:
        print(said := news)
    time.sleep(2)
print("Every node has been handed back.")
