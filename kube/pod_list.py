"""Pods as an API server lists them: their specs, and the ids of their running containers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from .decode import read_pod
from .fields import Field
from .pod import Pod, check_uid

_MIRROR = "kubernetes.io/config.mirror"


@dataclass(frozen=True)
class PodList:
    """Both are by the UID that the pod has on its node."""

    pods: dict[str, Pod] = field(default_factory=dict)
    container_names: dict[str, dict[str, str]] = field(default_factory=dict)
    """By the runtime's id."""


def read_pod_list(documents: Iterable[Field]) -> PodList:
    """Read Pods and lists of them. Anything else is an error, lest every pod seem to be gone."""
    listing = PodList()
    for item in (item for document in documents for item in _items(document)):
        pod, metadata = read_pod(item), item["metadata"]
        # The API server's copy of a static pod has a UID of its own.
        mirrored = metadata["annotations"][_MIRROR]
        uid = mirrored if mirrored.text() else metadata["uid"]
        if not uid.text():
            raise uid.error("required: list the pods with `kubectl get pods -A -o json`")
        pod = replace(pod, uid=uid.parse(check_uid))
        listing.pods[pod.uid] = pod
        listing.container_names[pod.uid] = {
            status["containerID"].text().rpartition("://")[2]: status["name"].text()
            for kind in ("initContainerStatuses", "containerStatuses")
            for status in item["status"][kind].elements()
            if status["state"]["running"].given
        }
    return listing


def _items(top: Field) -> Iterator[Field]:
    if isinstance(top.value, list):
        for item in top.elements():
            yield from _items(item)
    elif "items" in top.mapping():
        if top["kind"].given:
            top["kind"].choice("List", "PodList")
        yield from _items(top["items"]) if top["items"].given else ()
    else:
        if top["kind"].given:
            top["kind"].choice("Pod")
        yield top
