"""Inside the guest: a one-node cluster of real containerd, kubelet and API server.

    cluster.start(cpuManagerPolicy="static")
    cluster.run(manifest("a", init(1), app(2)))
    assert cluster.container("a").cpus == "2-3"

To start a shim between containerd and the kubelet, take the steps of `start` one by one.
"""

import json
from contextlib import contextmanager
from copy import deepcopy

from support.apiserver import Api, ApiError
from support.commands import run
from support.waiting import wait_until

from . import node_services
from .containers import POD_SECONDS, REPORT_CPUS, running_containers
from .layout import API_PORT, BUSYBOX_IMAGE, KUBECONFIG

NODE = "test-node"
PODS = "/api/v1/namespaces/default/pods"
EVENTS = "/api/v1/namespaces/default/events"
STAY = "trap 'exit 0' TERM; sleep 2147483647 & wait"


def runnable(manifest):
    """Fill in what a pod needs in order to run here. What the manifest states is kept."""
    pod = deepcopy(manifest)
    pod.pop("status", None)
    spec = pod["spec"] = {
        "nodeName": NODE,
        "hostNetwork": True,
        "enableServiceLinks": False,
        **pod["spec"],
    }
    for kind in ("initContainers", "containers"):
        for container in spec.get(kind, ()):
            stays = kind == "containers" or container.get("restartPolicy") == "Always"
            script = f"{REPORT_CPUS}; {STAY}" if stays else REPORT_CPUS
            container.setdefault("command", ["sh", "-c", script])
            container.setdefault("image", BUSYBOX_IMAGE)
            container.setdefault("imagePullPolicy", "Never")
    return pod


class Cluster:
    """Pods are in the namespace `default`, and go by their names."""

    start_containerd = staticmethod(node_services.start_containerd)
    configure_kubelet = staticmethod(node_services.configure_kubelet)

    def __init__(self):
        self.api = Api.from_kubeconfig(KUBECONFIG)

    def start(self, **kubelet_fields):
        self.configure_kubelet(**kubelet_fields)
        self.start_containerd(kubelet_fields.get("cgroupDriver", "systemd"))
        self.start_kubelet()

    def start_kubelet(self):
        """Start or restart the kubelet, and wait for the node to be Ready."""
        node_services.start_kubelet()
        wait_until(self._is_ready, "the node to be Ready", POD_SECONDS, despite=ApiError)

    def _is_ready(self):
        conditions = self.api.get(f"/api/v1/nodes/{NODE}")["status"]["conditions"]
        return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)

    def create(self, manifest):
        return self.api.create(PODS, runnable(manifest))

    def run(self, *manifests):
        """Create the pods at once, and wait until all are running."""
        for pod in [self.create(manifest) for manifest in manifests]:
            self.wait_for_phase(pod["metadata"]["name"], "Running")

    def add_static_pod(self, manifest):
        """Return the name that the kubelet gives the pod, and the file to remove to end it."""
        name, pod = manifest["metadata"]["name"], runnable(manifest)
        path, hidden = (node_services.STATIC_PODS / each for each in (f"{name}.json", ".new"))
        hidden.write_text(json.dumps(pod))
        return f"{name}-{NODE}", hidden.rename(path)

    def pod(self, name):
        return self.api.get(f"{PODS}/{name}")

    def events(self, name):
        return self.api.get(f"{EVENTS}?fieldSelector=involvedObject.name={name}")["items"]

    def wait_for_status(self, name, condition, what):
        """Wait until `condition(status)` holds, and return the status. A failure shows events."""

        def reached():
            status = self.pod(name)["status"]
            return status if condition(status) else None

        try:
            return wait_until(reached, f"pod {name} {what}", POD_SECONDS, despite=ApiError)
        except AssertionError as error:
            for event in self.events(name):
                error.add_note(f"{event['reason']}: {event['message']}")
            raise

    def wait_for_phase(self, name, phase):
        ends = (phase, "Succeeded", "Failed")
        status = self.wait_for_status(
            name, lambda status: status["phase"] in ends, f"to be {phase}"
        )
        assert status["phase"] == phase, status
        return status

    def container(self, pod, name="main"):
        """Wait until the container runs, by the runtime's own records, and return it."""
        what = f"container {name!r} of {pod} to run"
        return wait_until(lambda: running_containers().get((pod, name)), what, POD_SECONDS)

    def ask_for_resize(self, name, container="main", *, requests=None, **limits):
        """Set limits, and requests to the same unless given. Return the container's resources."""
        limits = {resource: str(amount) for resource, amount in limits.items()}
        change = {
            "name": container,
            "resources": {"limits": limits, "requests": requests or limits},
        }
        pod = self.api.patch(f"{PODS}/{name}/resize", {"spec": {"containers": [change]}})
        return _named(pod["spec"]["containers"], container)["resources"]

    def wait_for_pending_resize(self, name, reason):
        """`reason` is Deferred or Infeasible."""

        def pending(status):
            found = [(each["type"], each.get("reason")) for each in status["conditions"]]
            return ("PodResizePending", reason) in found

        self.wait_for_status(name, pending, f"to have a resize that is {reason}")

    def resize(self, name, container="main", **amounts):
        """Ask, and wait until the kubelet reports it. With no quota to read, it never does."""
        wanted = self.ask_for_resize(name, container, **amounts)

        def done(status):
            waiting = any(each["type"].startswith("PodResize") for each in status["conditions"])
            present = _named(status["containerStatuses"], container).get("resources")
            return present == wanted and not waiting

        self.wait_for_status(name, done, f"to be resized to {wanted}")

    def delete(self, name, *, force=False):
        """Delete the pod and wait until it has gone. If forced, its containers may still run."""
        self.api.delete(f"{PODS}/{name}", **({"gracePeriodSeconds": 0} if force else {}))
        wait_until(lambda: not self.api.exists(f"{PODS}/{name}"), f"{name} to go", POD_SECONDS)

    @contextmanager
    def api_server_down(self):
        """Refuse everything in the guest that talks to the API server, this object included."""
        rule = (
            "OUTPUT",
            "-p",
            "tcp",
            "--dport",
            API_PORT,
            "-j",
            "REJECT",
            "--reject-with=tcp-reset",
        )
        run("iptables", "--insert", *rule)
        try:
            yield
        finally:
            run("iptables", "--delete", *rule)

    def wipe(self):
        node_services.wipe()
        for collection in (PODS, EVENTS, "/api/v1/nodes"):
            self.api.delete(collection, gracePeriodSeconds=0)


@contextmanager
def clean_cluster():
    """Yield a cluster with nothing started, and wipe it afterwards."""
    cluster = Cluster()
    # A run that was killed may have left pods behind.
    cluster.wipe()
    try:
        yield cluster
    finally:
        cluster.wipe()


def _named(containers, name):
    return next(each for each in containers if each["name"] == name)
