"""A Kubernetes Pod as a `Pod`, defaulted and validated in the fields that corelet reads.

To read one more field, add it to `Pod`, its level's `Shape`, `read_template` and encode.py.
"""

import re

from msgspec.structs import replace

from .decode_resources import container_resources, pod_level_resources, resource_list
from .documents import read_json
from .errors import InputError
from .fields import Field
from .limits import MAX_CONTAINERS
from .pod import ANNOTATION_PREFIX, Container, Pod, QosClass, Role, check_uid, pod_uid
from .resources import qos_class
from .slips import Shape, Slips

_LABEL = r"[a-z0-9](?:[a-z0-9-]*[a-z0-9])?"
_DNS_LABEL = re.compile(_LABEL)
_DNS_SUBDOMAIN = re.compile(rf"{_LABEL}(?:\.{_LABEL})*")

_POD = Shape(
    ("apiVersion", "kind", "metadata", "spec", "status"),
    misplaced=("containers", "initContainers", "resources", "namespace"),
)
METADATA = Shape(("name", "namespace", "uid", "labels", "annotations"))
_SPEC = Shape(
    ("containers", "initContainers", "overhead", "resources"),
    misplaced=("requests", "limits", "replicas", "namespace"),
)
_CONTAINER = Shape(
    ("name", "resources", "restartPolicy"),
    misplaced=("requests", "limits", "cpu", "memory", "containers", "initContainers"),
)
_QOS_CLASSES = {qos.value: qos for qos in QosClass}


def pod_from_json(text: str) -> Pod:
    """Read one Pod. Whatever an API server has stored is accepted, unknown fields included."""
    top = read_json(text, "pod")
    if top["kind"].given:
        top["kind"].choice("Pod")
    return read_pod(top)


def read_pod(top: Field) -> Pod:
    slips = Slips(top)
    namespace, name = read_identity(top, slips)
    uid_field, status = top["metadata"]["uid"], top["status"]
    uid = uid_field.parse(check_uid) if uid_field.text() else pod_uid(namespace, name)
    pod = read_template(top, slips)
    return replace(
        pod,
        namespace=namespace,
        name=name,
        uid=uid,
        qos=_stated_qos(status["qosClass"], pod.qos, slips),
        finished=status["phase"].text() in ("Succeeded", "Failed"),
    )


def read_identity(top: Field, slips: Slips) -> tuple[str, str]:
    """Return any object's namespace and name."""
    slips.check(top, _POD)
    metadata = top["metadata"]
    slips.check(metadata, METADATA)
    name, namespace = metadata["name"], metadata["namespace"]
    if not name.given and metadata["generateName"].given:
        raise name.error("a name is required; corelet does not make one from generateName")
    return namespace.parse(check_label) if namespace.text() else "default", name.parse(check_name)


def read_template(template: Field, slips: Slips) -> Pod:
    """Read what a Pod and a workload's template share, as a pod with no identity yet."""
    metadata, spec = template["metadata"], template["spec"]
    slips.check(spec, _SPEC)
    containers = _containers(spec, slips)
    requests, limits = pod_level_resources(spec["resources"], containers, slips)
    annotations = metadata["annotations"]
    ours = (annotations[key] for key in annotations.mapping() if key.startswith(ANNOTATION_PREFIX))
    pod = Pod(
        namespace="",
        name="",
        uid="",
        qos=QosClass.BEST_EFFORT,
        containers=containers,
        overhead=resource_list(spec["overhead"], slips),
        requests=requests,
        limits=limits,
        labels=metadata["labels"].texts(),
        annotations={field.name: field.text() for field in ours},
    )
    qos = qos_class(pod)
    if spec["resources"].given and not (requests or limits) and qos is not QosClass.BEST_EFFORT:
        spec["resources"].warn("even empty, this alone decides the class, which is BestEffort")
        return pod
    return replace(pod, qos=qos)


def check_name(text: str) -> str:
    """Return the name of a pod or a workload: a DNS subdomain."""
    return _check(text, _DNS_SUBDOMAIN, 253, "lower-case letters, digits, dashes and dots")


def check_label(text: str) -> str:
    """Return the name of a namespace or a container: a DNS label."""
    return _check(text, _DNS_LABEL, 63, "lower-case letters, digits and dashes")


def _check(text: str, form: re.Pattern[str], longest: int, alphabet: str) -> str:
    if not text:
        raise InputError("a name is required")
    if len(text) > longest or not form.fullmatch(text):
        raise InputError(
            f"invalid name {text[:80]!r}: expected up to {longest} {alphabet}, "
            "starting and ending with a letter or digit"
        )
    return text


def _containers(spec: Field, slips: Slips) -> tuple[Container, ...]:
    first, apps = spec["initContainers"].elements(), spec["containers"].elements()
    if not apps:
        raise spec["containers"].error("a pod needs at least one container")
    if (count := len(first) + len(apps)) > MAX_CONTAINERS:
        raise spec.error(f"{count} containers are above the limit of {MAX_CONTAINERS}")
    containers: dict[str, Container] = {}
    for index, field in enumerate(first + apps):
        slips.check(field, _CONTAINER)
        name = field["name"].parse(check_label)
        if name in containers:
            raise field["name"].error(f"duplicate container name {name!r}")
        role = _init_role(field["restartPolicy"], slips) if index < len(first) else Role.APP
        requests, limits = container_resources(field, slips)
        containers[name] = Container(name, requests, limits, role)
    return tuple(containers.values())


def _init_role(restart_policy: Field, slips: Slips) -> Role:
    policy = restart_policy.text()
    if policy not in ("", "Always", "Never", "OnFailure"):
        slips.report(restart_policy, f"unknown policy {policy[:40]!r}; a sidecar has Always")
    return Role.SIDECAR if policy == "Always" else Role.INIT


def _stated_qos(field: Field, computed: QosClass, slips: Slips) -> QosClass:
    """The class in a pod's status wins, as it does for the kubelet."""
    text = field.text()
    if text and text not in _QOS_CLASSES:
        slips.report(field, f"{text[:40]!r} is not one of {', '.join(_QOS_CLASSES)}")
    stated = _QOS_CLASSES.get(text, computed)
    if stated is not computed:
        field.warn(f"{stated} is used, though the resources make the pod {computed}")
    return stated
