"""A node's status as text: its CPU map, its pods, and whatever is amiss."""

from collections.abc import Iterator, Mapping

import click

from ..cpumanager.cpuset import CpuSet
from ..proto.v1 import resource_manager_pb2 as api
from .cpu_map import ISOLATED, RESERVED, SHARED, Mark, draw_cpus, pod_marks
from .output import printable, table


def draw_node(status: api.GetStatusResponse, *, holders_only: bool = False) -> Iterator[str]:
    yield (
        f"policy {status.policy}; reserved (r): {status.reserved or 'none'}; "
        f"shared pool (.): {status.default_cpu_set or 'empty'}"
    )
    yield ""
    holders = [pod for pod in status.pods if pod.cpus]
    by_uid = dict(zip((pod.uid for pod in holders), pod_marks(), strict=False))
    pool = CpuSet.parse(status.default_cpu_set)
    by_cpu = {cpu.id: ISOLATED for cpu in status.cpus if cpu.id not in pool}
    by_cpu.update(dict.fromkeys(CpuSet.parse(status.reserved), RESERVED))
    for pod in holders:
        by_cpu.update(dict.fromkeys(CpuSet.parse(",".join(pod.cpus.values())), by_uid[pod.uid]))
    yield from draw_cpus(status.cpus, by_cpu)

    if pods := holders if holders_only else status.pods:
        yield ""
        yield from table(("", "NAMESPACE", "NAME", "QOS", "CPUS"), (_row(p, by_uid) for p in pods))
    if notes := list(_notes(status)):
        yield ""
        yield from (f"{click.style(kind, fg='red', bold=True)} {printable(t)}" for kind, t in notes)


def pod_label(about: api.Conflict | api.Move) -> str:
    return f"{about.namespace}/{about.name}" if about.name else about.pod_uid


def _row(pod: api.Pod, marks: Mapping[str, Mark]) -> list[str]:
    mark = marks.get(pod.uid, SHARED)
    cpus = " ".join(f"{name}={pod.cpus[name]}" for name in sorted(pod.cpus)) or "shared"
    cpus += " (inferred)" * pod.inferred + f" ({pod.phase})" * (pod.phase != "active")
    texts = (pod.namespace or "-", pod.name or pod.uid, pod.qos_class, cpus)
    return [mark.paint(mark.letters), *map(printable, texts)]


def _notes(status: api.GetStatusResponse) -> Iterator[tuple[str, str]]:
    if status.shared_pool_empty:
        yield "note:", "the shared pool is empty, so shared containers run on the reserved CPUs"
    for noise in status.noise:
        yield "noise:", noise
    for conflict in status.conflicts:
        yield "conflict:", f"{pod_label(conflict)}: {conflict.message}"
    for problem in status.problems:
        yield "problem:", problem
