"""The part of a node's status that is about quotas, classes, namespaces and waiting pods."""

from collections.abc import Iterator

from ..proto.v1 import resource_manager_pb2 as api
from .output import printable, table


def draw_objects(status: api.GetStatusResponse) -> Iterator[str]:
    tables: dict[tuple[str, ...], list[tuple[str, ...]]] = {
        ("NAMESPACE", "QUOTA", "USED/HARD"): [
            (quota.namespace, quota.name, _usage(quota)) for quota in status.quotas
        ],
        ("PRIORITY CLASS", "VALUE"): [
            (each.name, f"{each.value}{' (default)' * each.global_default}")
            for each in status.priority_classes
        ],
        ("NAMESPACE", "WAITING", "PRIORITY", "REASON"): [
            (pod.namespace, pod.name, str(pod.priority), pod.reason) for pod in status.waiting
        ],
    }
    for header, rows in tables.items():
        if rows:
            yield ""
            yield from table(header, ([printable(cell) for cell in row] for row in rows))


def objects_json(status: api.GetStatusResponse) -> dict[str, object]:
    return {
        "quotas": [
            {
                "namespace": quota.namespace,
                "name": quota.name,
                "hard": dict(sorted(quota.hard.items())),
                "used": dict(sorted(quota.used.items())),
            }
            for quota in status.quotas
        ],
        "priorityClasses": [
            {"name": each.name, "value": each.value, "globalDefault": each.global_default}
            for each in status.priority_classes
        ],
        "namespaces": [
            {"name": each.name, "labels": dict(sorted(each.labels.items()))}
            for each in status.namespaces
        ],
        "waiting": [
            {
                "namespace": pod.namespace,
                "name": pod.name,
                "uid": pod.uid,
                "priority": pod.priority,
                "reason": pod.reason,
                "message": pod.message,
            }
            for pod in status.waiting
        ],
    }


def _usage(quota: api.Quota) -> str:
    return " ".join(f"{n}={quota.used[n]}/{quota.hard[n]}" for n in sorted(quota.hard)) or "-"
