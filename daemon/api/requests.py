"""From the API's messages to checked values. Each raises InputError, naming the field."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Final

import structlog
from msgspec.structs import replace

from ...admission.amounts import total_of
from ...admission.model.entry import Origin, Owner, Resources
from ...admission.model.refusal import NotInLedger
from ...admission.runtime import ContainerReport, SandboxReport
from ...cgroups.drivers.names import parse_pod_cgroup
from ...cpumanager.cpuset import CpuSet
from ...cpumanager.hints import Hint, ProviderHints
from ...cpumanager.topology import MAX_NODES
from ...host.processes import pid_namespace, start_time
from ...kube.errors import InputError
from ...kube.limits import MAX_PODS
from ...kube.names import check_label
from ...kube.parse.annotations import own_annotations, planned_text
from ...kube.parse.pods import pod_from_json
from ...kube.pod import Pod, QosClass, check_uid
from ...kube.quantity import Quantity
from ...kube.resources import DEFAULT_PERIOD_US
from ...kube.sizes import TooLarge, stored_size
from ...proto.v1 import resource_manager_pb2 as api

MAX_HINTS: Final = 256
"""Of one pod, with each provider counting as one too."""
MAX_HINT_BYTES: Final = 16 << 10
"""Of one pod, in the state file."""
MAX_LISTED_CONTAINERS: Final = 50_000

_RUNTIME_ID = re.compile(r"(?:[0-9A-Za-z][0-9A-Za-z_.-]{0,127})?")
_MAX_NAME = 253

_MAX_CGROUP_PATH = 4096
_log = structlog.get_logger()


def read_uid(text: str) -> str:
    with _field("pod_uid"):
        return check_uid(text)


def check_listing(request: api.SynchronizeRequest) -> None:
    _check_count("sandboxes", len(request.sandboxes), MAX_PODS)
    _check_count("containers", len(request.containers), MAX_LISTED_CONTAINERS)


def read_hints(messages: Collection[api.TopologyHints]) -> tuple[ProviderHints, ...]:
    _check_count("hints", sum(1 + len(message.hints) for message in messages), MAX_HINTS)
    with _field("hints"):
        hints = tuple(
            ProviderHints(
                message.resource,
                tuple(_hint(hint) for hint in message.hints),
                message.container_name,
            )
            for message in messages
        )
    _check_count("bytes of hints", stored_size(hints), MAX_HINT_BYTES)
    return hints


def read_process(message: api.Process) -> Owner:
    if message.pid <= 0:
        raise InputError(f"pid: {message.pid} is not a process id")
    if message.pid_namespace not in (0, pid_namespace()):
        raise InputError("pid_namespace: the caller and the daemon are in different pid namespaces")
    if (started := start_time(message.pid)) is None:
        raise NotInLedger(f"there is no process {message.pid}")
    return Owner(message.pid, started)


def read_sandbox(message: api.Sandbox, forgiven: type[InputError] = TooLarge) -> SandboxReport:
    """A kubelet's pod goes without a spec or hints that have an error which is `forgiven`."""
    with _field("sandbox"):
        spec = None
        hints: tuple[ProviderHints, ...] = ()
        with _forgiving(forgiven, message.pod_uid):
            spec = _spec(message) if message.pod_json else None
        with _forgiving(forgiven, message.pod_uid):
            hints = read_hints(message.hints)
        named = parse_pod_cgroup(message.cgroup_parent[:_MAX_CGROUP_PATH])
        if spec and named and QosClass.BEST_EFFORT in (spec.qos, named.qos):
            spec = replace(spec, qos=named.qos)  # Kubelets differ on an empty `spec.resources`.
        return SandboxReport(
            id=read_id(message.id),
            pod=spec or _inferred_pod(message),
            origin=Origin.SPEC if spec else Origin.INFERRED,
            total=total_of(read_resources(message.resources)),
            cgroup_parent=message.cgroup_parent if named else "",
            hints=hints,
            unconfirmed=message.unconfirmed,
        )


def read_container(message: api.Container, *, creating: bool = False) -> ContainerReport:
    resources, held = read_resources(message.resources), message.resources.cpuset
    quota = max(message.lifted_cpu_quota, 0) if message.lifted_cpu_quota else resources.quota
    with _field("container"):
        return ContainerReport(
            id=read_id(message.id),
            pod_uid=read_uid(message.pod_uid),
            name=check_label(message.name),
            sandbox_id=read_id(message.sandbox_id),
            resources=resources._replace(quota=quota),
            cpuset=CpuSet.parse(held),
            created_cpuset=CpuSet.parse(held if creating else message.created_cpuset),
            lifted=resources.quota < 0,
            exited=message.exited and not creating,
        )


def read_resources(message: api.Resources) -> Resources:
    period = message.cpu_period if message.cpu_period > 0 else DEFAULT_PERIOD_US
    return Resources(
        max(0, message.cpu_shares), message.cpu_quota, period, max(0, message.memory_limit)
    )


def _check_count(name: str, count: int, limit: int) -> None:
    if count > limit:
        raise TooLarge(f"{name}: {count} are above the limit of {limit}")


def _hint(message: api.TopologyHint) -> Hint:
    if (node := max(message.numa_nodes, default=0)) >= MAX_NODES:
        raise InputError(f"NUMA node {node} is above the highest id, {MAX_NODES - 1}")
    return Hint(CpuSet.of(message.numa_nodes), message.preferred)


def _spec(message: api.Sandbox) -> Pod:
    pod = pod_from_json(message.pod_json)
    if message.pod_uid not in ("", pod.uid):
        raise InputError(f"pod_uid is {message.pod_uid!r}, but pod_json has {pod.uid}")
    return pod


def _inferred_pod(message: api.Sandbox) -> Pod:
    if max(len(message.namespace), len(message.name)) > _MAX_NAME:
        raise InputError(f"a namespace or name can have at most {_MAX_NAME} characters")
    if (cgroup := parse_pod_cgroup(message.cgroup_parent)) is None:
        raise InputError(
            f"without pod_json, cgroup_parent must be a pod's cgroup under kubepods, "
            f"not {message.cgroup_parent[:300]!r}"
        )
    overhead = total_of(read_resources(message.overhead)).request
    return Pod(
        namespace=message.namespace,
        name=message.name,
        uid=read_uid(message.pod_uid),
        qos=cgroup.qos,
        containers=(),
        overhead={"cpu": Quantity.of_milli(overhead)} if overhead else {},
        annotations=own_annotations(message.annotations),
        planned_cpus=planned_text(message.annotations),
    )


def read_id(text: str) -> str:
    if not _RUNTIME_ID.fullmatch(text):
        raise InputError(f"id: {text[:140]!r} is not up to 128 letters, digits and `_.-`")
    return text


@contextmanager
def _field(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


@contextmanager
def _forgiving(kind: type[InputError], uid: str) -> Iterator[None]:
    try:
        yield
    except kind as error:
        _log.warning("spec or hints ignored", uid=uid[:140], cause=str(error))
