"""The quotas, priority classes and namespaces that are in force, as one immutable value."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Final

from msgspec.structs import replace

from ..kube.objects import ClusterObject, Namespace, ObjectKey, PriorityClass, ResourceQuota
from ..kube.pod import Pod

_NAME_LABEL: Final = "kubernetes.io/metadata.name"
_SYSTEM_PRIORITIES: Final = {
    "system-cluster-critical": 2_000_000_000,
    "system-node-critical": 2_000_001_000,
}


@dataclass(frozen=True, eq=False)
class Cluster:
    objects: Mapping[ObjectKey, ClusterObject] = field(default_factory=dict)

    @classmethod
    def of(cls, objects: Iterable[ClusterObject]) -> "Cluster":
        """Of two objects with one key, the later counts."""
        return cls({each.key: each for each in objects})

    @cached_property
    def quotas(self) -> tuple[ResourceQuota, ...]:
        found = (each for each in self.objects.values() if isinstance(each, ResourceQuota))
        return tuple(sorted(found, key=lambda quota: quota.key))

    @cached_property
    def namespaces(self) -> Mapping[str, Mapping[str, str]]:
        """The labels of the namespaces that have an object."""
        return {n.name: n.labels for n in self.objects.values() if isinstance(n, Namespace)}

    @cached_property
    def default_class(self) -> str:
        """Of several, the lowest counts, as it does for an API server."""
        classes = (each for each in self.objects.values() if isinstance(each, PriorityClass))
        return min(((c.value, c.name) for c in classes if c.global_default), default=(0, ""))[1]

    def labels_of(self, namespace: str) -> Mapping[str, str]:
        """An API server labels every namespace with its name."""
        return {**self.namespaces.get(namespace, {}), _NAME_LABEL: namespace}

    def defaulted(self, pod: Pod) -> Pod:
        """Give a new pod the default class. One with a priority has had that done already."""
        if pod.priority_class or pod.priority is not None or not self.default_class:
            return pod
        return replace(pod, priority_class=self.default_class)

    def priority_of(self, pod: Pod) -> int:
        name = self.defaulted(pod).priority_class
        known = self.objects.get(ObjectKey("PriorityClass", "", name))
        if isinstance(known, PriorityClass):
            return known.value
        return _SYSTEM_PRIORITIES.get(name, pod.priority or 0)
