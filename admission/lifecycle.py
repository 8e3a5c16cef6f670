"""Decisions on a container runtime's events. Those about a superseded id change nothing."""

from collections.abc import Collection

from .decide import arrive, check_active, update
from .entry import Entry, Origin, Phase
from .healing import make_do
from .inferred import grant_container
from .ledger import Ledger
from .placing import place
from .reports import ContainerReport, SandboxReport, with_resources, with_sandbox


def start_sandbox(ledger: Ledger, sandbox: SandboxReport) -> Ledger:
    known = ledger.entries.get(sandbox.pod.uid)
    entry = with_sandbox(known, sandbox)
    if known is None or not known.live:
        return arrive(ledger, entry)
    check_active(known)
    return ledger.put(entry if entry.origin is known.origin else make_do(ledger, entry))


def stop_sandbox(ledger: Ledger, uid: str, sandbox_id: str, *, removed: bool = False) -> Ledger:
    """An empty id stands for whichever sandbox the pod has."""
    entry = ledger.entries.get(uid)
    if entry is None or sandbox_id not in ("", entry.sandbox_id):
        return ledger
    if removed or entry.origin is Origin.IMPORTED:
        return ledger.without(uid)
    return ledger.put(entry.with_(phase=Phase.DORMANT, container_ids={}))


def create_container(
    ledger: Ledger, container: ContainerReport, exited: Collection[str] = ()
) -> Ledger:
    """Record a container that is about to start, or refuse if it cannot have its CPUs."""
    entry = ledger.require(container.pod_uid)
    ids = {name: id_ for name, id_ in entry.container_ids.items() if name not in exited}
    entry = entry.with_(container_ids={**ids, container.name: container.id})
    ledger = _follow(ledger, entry, container)

    entry = ledger.entries[container.pod_uid]
    if container.name not in entry.granted and any(d.name == container.name for d in entry.unmet):
        # The pod was adopted without CPUs. Its running containers carry on, but none starts so.
        return ledger.put(entry.with_(cpus=place(ledger, entry)))
    return ledger


def update_container(ledger: Ledger, container: ContainerReport) -> Ledger:
    entry = ledger.require(container.pod_uid)
    return ledger if _superseded(entry, container) else _follow(ledger, entry, container)


def stop_container(ledger: Ledger, container: ContainerReport) -> Ledger:
    """The container keeps its CPUs: it may restart, and an init container may run again."""
    entry = ledger.entries.get(container.pod_uid)
    if entry is None or container.id not in ("", entry.container_ids.get(container.name)):
        return ledger
    ids = {name: id_ for name, id_ in entry.container_ids.items() if name != container.name}
    return ledger.put(entry.with_(container_ids=ids))


def _follow(ledger: Ledger, entry: Entry, container: ContainerReport) -> Ledger:
    check_active(entry)
    entry = with_resources(entry, container)
    if entry.origin is Origin.SPEC:
        return update(ledger, entry)
    return ledger.put(grant_container(ledger, entry, container.name))


def _superseded(entry: Entry, container: ContainerReport) -> bool:
    current = entry.container_ids.get(container.name)
    return bool(current and container.id and current != container.id)
