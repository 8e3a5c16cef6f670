"""From a reload to the API's account of it."""

from collections.abc import Iterator

from ..cpumanager.cpuset import NO_CPUS, CpuSet
from ..proto.v1 import resource_manager_pb2 as api
from .reconfiguring import Reload
from .replies import conflict_messages


def reload_reply(reload: Reload) -> api.ReloadResponse:
    before, after = reload.before, reload.after
    return api.ReloadResponse(
        changed_settings=reload.changed_settings,
        reserved=_change(before.settings.reserved, after.settings.reserved),
        default_cpu_set=_change(before.pool, after.pool),
        moves=_moves(reload),
        conflicts=conflict_messages(after),
        warnings=reload.warnings,
    )


def _moves(reload: Reload) -> Iterator[api.Move]:
    for old, new in reload.after.changes_since(reload.before):
        if old is None or new is None:
            continue
        pod = new.pod
        for name in sorted({*old.granted, *new.granted}):
            was, now = old.granted.get(name, NO_CPUS), new.granted.get(name, NO_CPUS)
            if was != now:
                yield api.Move(
                    namespace=pod.namespace,
                    name=pod.name,
                    pod_uid=pod.uid,
                    container_name=name,
                    cpus=_change(was, now),
                )


def _change(before: CpuSet, after: CpuSet) -> api.CpuSetChange:
    return api.CpuSetChange(before=str(before), after=str(after))
