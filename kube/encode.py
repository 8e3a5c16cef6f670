"""A `Pod` as a Kubernetes Pod that reads back equal to it."""

from typing import Any

import msgspec

from .pod import Container, Pod, ResourceList, Role


def pod_to_json(pod: Pod) -> str:
    return msgspec.json.encode(pod_to_object(pod)).decode()


def pod_to_object(pod: Pod) -> dict[str, Any]:
    """Return the Pod as plain dicts, lists and strings."""
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": _present(
            namespace=pod.namespace,
            name=pod.name,
            uid=pod.uid,
            labels=dict(pod.labels),
            annotations=dict(pod.annotations),
        ),
        "spec": _present(
            initContainers=[_container(c) for c in pod.containers if c.role is not Role.APP],
            containers=[_container(c) for c in pod.containers if c.role is Role.APP],
            overhead=_amounts(pod.overhead),
            resources=_resources(pod),
        ),
        "status": _present(qosClass=pod.qos.value, phase="Succeeded" if pod.finished else None),
    }


def _container(container: Container) -> dict[str, object]:
    return _present(
        name=container.name,
        restartPolicy="Always" if container.role is Role.SIDECAR else None,
        resources=_resources(container),
    )


def _resources(owner: Pod | Container) -> dict[str, object]:
    return _present(requests=_amounts(owner.requests), limits=_amounts(owner.limits))


def _amounts(amounts: ResourceList) -> dict[str, str]:
    return {name: str(amount) for name, amount in amounts.items()}


def _present(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value}
