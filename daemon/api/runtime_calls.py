"""The calls that a container runtime's shim makes."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Final, TypeVar

import grpc
import structlog
from msgspec.structs import replace

from ...admission import runtime
from ...admission.decide import Change
from ...admission.listing import Drafts, Slice, slices, synchronize
from ...admission.model.entry import Entry, Resources
from ...admission.model.isolation import find_nic
from ...admission.model.ledger import Ledger
from ...admission.model.refusal import Refusal
from ...admission.model.settings import Settings
from ...admission.runtime import ContainerReport, SandboxReport
from ...cgroups.drivers.wanted import NO_QUOTA, PodGrant, Wanted
from ...cgroups.enforcer import Enforcer
from ...cpumanager.cpuset import NO_CPUS, CpuSet
from ...kube.errors import InputError
from ...kube.limits import MAX_PODS
from ...kube.sizes import TooLarge
from ...proto.v1 import resource_manager_pb2 as api
from ..commit.engine import Engine, Request
from ..commit.wanted import grant
from ..commit.writer import Writer
from ..telemetry import Telemetry
from . import replies
from .calls import Submitter, rpc, wait_for
from .requests import (
    check_listing,
    read_container,
    read_id,
    read_resources,
    read_sandbox,
    read_uid,
)
from .shim_contact import ShimContact

RECHECK_SECONDS: Final = (0.2, 1, 3)
"""The runtime writes a container's cgroup after our reply, and the kubelet the pod's after that."""
LONGEST_LIFT_SECONDS: Final = 30
"""The runtime may fail, or the shim die, and then nobody says that its write is over."""

_Message = TypeVar("_Message")
_Report = TypeVar("_Report")
_Reply = TypeVar("_Reply", api.CreateContainerResponse, api.UpdateContainerResponse)
_log = structlog.get_logger()


@dataclass
class _Listing:
    """A `Synchronize`, and what has been worked out from it."""

    data: bytes
    settings: Settings
    sandboxes: list[SandboxReport]
    containers: list[ContainerReport]
    drafts: Drafts = field(default_factory=Drafts)
    stale: set[str] = field(default_factory=set)
    """The containers, by id, whose listed amounts are not those that they have."""
    answered_from: Ledger | None = None
    answer: api.SynchronizeResponse = field(default_factory=api.SynchronizeResponse)


class RuntimeCalls:
    def __init__(
        self,
        engine: Engine,
        writer: Writer,
        enforcer: Enforcer,
        telemetry: Telemetry,
        shim: ShimContact,
        nic_nodes: Callable[[str], CpuSet],
        cpus_file: replies.CpusFile,
    ) -> None:
        self._cpus_file = cpus_file
        self._engine = engine
        self._writer = writer
        self._telemetry = telemetry
        self._submit = Submitter(engine, writer, telemetry)
        self._shim = shim
        self._nic_nodes = nic_nodes
        self._path = enforcer.pod_path
        self._cgroup_version = enforcer.version
        self._lifts: dict[tuple[str, str], object] = {}
        """By pod UID and container name. Only the writer's thread uses it."""
        self._enforcer = enforcer
        self._ended = _EndedSandboxes()
        self._last_listing = deque[_Listing](maxlen=1)

    @rpc
    def StartSandbox(
        self, request: api.StartSandboxRequest, context: grpc.ServicerContext
    ) -> api.StartSandboxResponse:
        sandbox = self._arriving(request.sandbox)

        def change(ledger: Ledger) -> Ledger:
            self._ended.check_start(sandbox.pod.uid, sandbox.id)
            return runtime.start_sandbox(ledger, sandbox)

        in_order = self._shim.in_order(request.call_number, sandbox.pod.uid, change)
        start = Request(in_order, is_listed=True)
        ledger, refusal = self._submit.admit(context, Entry(sandbox.pod), start)
        if refusal is not None:
            return api.StartSandboxResponse(reason=refusal.reason, message=refusal.message)
        pod = replies.pod_message(ledger, ledger.entries[sandbox.pod.uid], self._path)
        return api.StartSandboxResponse(admitted=True, pod=pod)

    @rpc
    def UpdateSandbox(
        self, request: api.UpdateSandboxRequest, context: grpc.ServicerContext
    ) -> api.UpdateSandboxResponse:
        sandbox = request.sandbox
        uid, told = read_uid(sandbox.pod_uid), read_resources(sandbox.resources)
        change = partial(runtime.update_sandbox, uid=uid, sandbox_id=sandbox.id, told=told)
        in_order = self._shim.in_order(request.call_number, uid, change)
        self._submit.change(context, Request(in_order, is_fact=True))
        self._check_soon(uid)
        return api.UpdateSandboxResponse()

    @rpc
    def StopSandbox(
        self, request: api.StopSandboxRequest, context: grpc.ServicerContext
    ) -> api.StopSandboxResponse:
        uid, sandbox_id = read_uid(request.pod_uid), read_id(request.sandbox_id)

        def change(ledger: Ledger) -> Ledger:
            self._ended.add(uid, sandbox_id, removed=request.removed)
            return runtime.stop_sandbox(ledger, uid, sandbox_id, removed=request.removed)

        self._stop(context, request.call_number, uid, change)
        return api.StopSandboxResponse()

    @rpc
    def CreateContainer(
        self, request: api.CreateContainerRequest, context: grpc.ServicerContext
    ) -> api.CreateContainerResponse:
        container = read_container(request.container, creating=True)
        sandbox = self._arriving(request.sandbox) if request.HasField("sandbox") else None
        if sandbox is not None and sandbox.pod.uid != container.pod_uid:
            raise InputError(f"the container is of pod {container.pod_uid}, but its sandbox is not")
        exited = frozenset(request.exited_containers)

        def change(ledger: Ledger) -> Ledger:
            self._ended.check_create(
                container.pod_uid, sandbox.id if sandbox else container.sandbox_id
            )
            if sandbox is not None:
                ledger = runtime.start_sandbox(ledger, sandbox)
            return runtime.create_container(ledger, container, exited)

        asking = Entry(sandbox.pod) if sandbox else self._engine.ledger.require(container.pod_uid)
        in_order = self._shim.in_order(request.call_number, container.pod_uid, change)
        start = Request(in_order, is_listed=True)
        return self._assign(api.CreateContainerResponse, context, asking, container, start)

    @rpc
    def StartContainer(
        self, request: api.StartContainerRequest, context: grpc.ServicerContext
    ) -> api.StartContainerResponse:
        container = read_container(request.container)
        self._writer.call(partial(self._end_lift, (container.pod_uid, container.name)))
        wait_for(context, self._writer.call(partial(self._check, container.pod_uid)))
        return api.StartContainerResponse()

    @rpc
    def UpdateContainer(
        self, request: api.UpdateContainerRequest, context: grpc.ServicerContext
    ) -> api.UpdateContainerResponse:
        container = read_container(request.container)
        asking = self._engine.ledger.require(container.pod_uid)
        change = partial(runtime.update_container, container=container)
        resize = Request(self._shim.in_order(request.call_number, container.pod_uid, change))
        reply = self._assign(api.UpdateContainerResponse, context, asking, container, resize)
        self._check_soon(container.pod_uid)
        if had := asking.instances.get(container.name):
            amounts = api.Resources(
                cpu_shares=had.shares, cpu_quota=had.quota, cpu_period=had.period
            )
            reply.previous.CopyFrom(amounts)
        return reply

    @rpc
    def StopContainer(
        self, request: api.StopContainerRequest, context: grpc.ServicerContext
    ) -> api.StopContainerResponse:
        container = read_container(request.container)
        change = partial(runtime.stop_container, container=container)
        self._stop(context, request.call_number, container.pod_uid, change)
        return api.StopContainerResponse()

    @rpc
    def Synchronize(
        self, request: api.SynchronizeRequest, context: grpc.ServicerContext
    ) -> api.SynchronizeResponse:
        check_listing(request)
        listing = self._read_listing(request)
        sandboxes, containers = listing.sandboxes, listing.containers
        for part in slices(self._engine.ledger, sandboxes, containers, listing.drafts):
            catch_up = partial(self._catch_up, part, listing.stale)
            in_order = self._shim.in_order(request.call_number, None, catch_up)
            ledger = self._submit.change(context, Request(in_order, is_fact=True))
        self._shim.synchronized(request.warning)
        self._writer.call(self._ended.note_listing)
        if listing.answered_from is not ledger:
            listing.answered_from, listing.answer = ledger, self._answer(ledger, listing)
        answer = listing.answer
        self._last_listing.append(listing)
        return answer

    def _read_listing(self, request: api.SynchronizeRequest) -> _Listing:
        """On a node at rest each is like the last, and reading it would be much of the idle work.

        The last is taken until its call is over, so that no two calls share its drafts.
        """
        listed = api.SynchronizeRequest(sandboxes=request.sandboxes, containers=request.containers)
        data = listed.SerializeToString(deterministic=True)
        settings = self._engine.ledger.settings
        with suppress(IndexError):
            if (last := self._last_listing.pop()).data == data and last.settings is settings:
                return last
        sandboxes = _readable(request.sandboxes, partial(self._arriving, forgiven=InputError))
        containers = _readable(request.containers, read_container)
        return _Listing(data, settings, list(sandboxes), list(containers))

    def _answer(self, ledger: Ledger, listing: _Listing) -> api.SynchronizeResponse:
        grants = cache(partial(grant, ledger))
        # A resize has already replaced the lifted quota that a stale listing shows.
        containers = (
            replace(each, lifted=False) if each.id in listing.stale else each
            for each in listing.containers
        )
        return api.SynchronizeResponse(
            assignments={
                each.id: self._assignment(ledger, grants(each.pod_uid), each, listed=True)
                for each in containers
                if (entry := ledger.entries.get(each.pod_uid))
                and entry.running.get(each.name) == each.id
            }
        )

    def _catch_up(self, part: Slice, stale: set[str], ledger: Ledger) -> Ledger:
        wanted = self._engine.wanted(ledger)
        believed = [self._unless_stale(ledger, wanted, each) for each in part.containers]
        stale.update(a.id for a, b in zip(part.containers, believed, strict=True) if a is not b)
        return synchronize(
            ledger,
            self._running(ledger, wanted, part.sandboxes),
            believed,
            stop_awaiting=self._shim.pods_had_time_to_return,
            just_stopped=self._ended.since_last_listing(),
            part=part,
        )

    def _stop(self, context: grpc.ServicerContext, number: int, uid: str, change: Change) -> None:
        in_order = self._shim.in_order(number, uid, change)
        self._submit.change(context, Request(in_order, is_fact=True, is_listed=True))

    def _arriving(
        self, message: api.Sandbox, forgiven: type[InputError] = TooLarge
    ) -> SandboxReport:
        sandbox, rules = read_sandbox(message, forgiven), self._engine.ledger.settings.isolation
        return replace(sandbox, nic=find_nic(rules, sandbox.pod, self._nic_nodes))

    def _running(
        self, ledger: Ledger, wanted: Wanted, sandboxes: list[SandboxReport]
    ) -> list[SandboxReport]:
        """Leave out those that show no sign of life, unless they ran and nothing says otherwise."""
        if not any(each.unconfirmed for each in sandboxes):
            return sandboxes
        gone = self._enforcer.unaccounted(wanted).gone
        live = {(e.pod.uid, e.sandbox_id) for e in ledger.live if e.pod.uid not in gone}
        return [
            each for each in sandboxes if not each.unconfirmed or (each.pod.uid, each.id) in live
        ]

    def _unless_stale(
        self, ledger: Ledger, wanted: Wanted, listed: ContainerReport
    ) -> ContainerReport:
        """After a restart CRI-O lists the amounts that a container was created with."""
        entry = ledger.entries.get(listed.pod_uid)
        if entry is None or not entry.live:
            return listed
        shares, known = listed.resources.shares, entry.instances.get(listed.name)
        known = known if known and known.id == listed.id else None
        if shares == 0 or (known and shares == known.shares):
            return listed
        is_true = self._enforcer.has_shares(wanted.pods[listed.pod_uid], listed.id, shares)
        if is_true is None:
            # It has exited since. Under driver none, only a replaced cpuset gives the listing away.
            doubted = self._cgroup_version or listed.cpuset != entry.cpus.get(listed.name, NO_CPUS)
            is_true = not (doubted and known and shares == known.created_shares)
        return listed if is_true else replace(listed, resources=Resources(), cpuset=NO_CPUS)

    def _check_soon(self, uid: str) -> None:
        for seconds in () if self._engine.ledger.settings.standalone else RECHECK_SECONDS:
            self._writer.after(seconds, partial(self._check, uid))

    def _assign(
        self,
        reply: type[_Reply],
        context: grpc.ServicerContext,
        asking: Entry,
        container: ContainerReport,
        request: Request,
    ) -> _Reply:
        try:
            ledger = self._submit.change(context, request)
        except Refusal as refusal:
            self._telemetry.asked(asking, self._engine.ledger.settings, refusal)
            return reply(reason=refusal.reason, message=refusal.message)
        if self._cgroup_version == 1 and not ledger.settings.standalone:
            key = container.pod_uid, container.name
            wait_for(context, self._writer.call(partial(self._lift, key)))
        given = self._assignment(ledger, grant(ledger, container.pod_uid), container)
        return reply(admitted=True, assignment=given)

    def _lift(self, key: tuple[str, str]) -> None:
        """Leave a pod without a quota while a runtime writes one of its containers'.

        runc rounds a quota up for systemd, and cgroup v1 refuses a container whose quota is above
        its pod's: https://github.com/opencontainers/runc/issues/4982
        """
        self._lifts[key] = lift = object()
        self._writer.after(LONGEST_LIFT_SECONDS, partial(self._end_lift, key, lift))
        self._engine.lift_quotas(frozenset(uid for uid, _ in self._lifts))

    def _end_lift(self, key: tuple[str, str], only: object = None) -> None:
        if key in self._lifts and only in (None, self._lifts[key]):
            del self._lifts[key]
            self._engine.lift_quotas(frozenset(uid for uid, _ in self._lifts))

    def _assignment(
        self, ledger: Ledger, pod: PodGrant, container: ContainerReport, *, listed: bool = False
    ) -> api.Assignment:
        given = replies.assignment_message(
            ledger, pod, container.name, self._cpus_file, self._cgroup_version
        )
        overrides = _overrides(given, container)
        if not listed or _needs_update(given, overrides, container):
            given.overrides.CopyFrom(overrides)
        return given

    def _check(self, uid: str) -> None:
        entry = self._engine.ledger.entries.get(uid)
        if entry is not None and entry.live:
            self._engine.repair([uid])


class _EndedSandboxes:
    """Those that the ledger may have forgotten. No call is later than two listings.

    Only the writer's thread uses it.
    """

    def __init__(self) -> None:
        self._latest: dict[tuple[str, str], bool] = {}
        """By pod UID and id, whether it was removed too."""
        self._earlier: dict[tuple[str, str], bool] = {}

    def add(self, uid: str, sandbox_id: str, *, removed: bool) -> None:
        if len(self._latest) >= MAX_PODS:
            self.note_listing()
        self._latest[uid, sandbox_id] = removed or bool(self._find(uid, sandbox_id))

    def note_listing(self) -> None:
        self._earlier, self._latest = self._latest, {}

    def since_last_listing(self) -> set[str]:
        return {uid for uid, _ in self._latest}

    def check_start(self, uid: str, sandbox_id: str) -> None:
        """One that has only stopped may be started again."""
        if self._find(uid, sandbox_id):
            raise runtime.superseded(f"sandbox {sandbox_id}")
        for each in (self._latest, self._earlier) if sandbox_id else ():
            each.pop((uid, sandbox_id), None)

    def check_create(self, uid: str, sandbox_id: str) -> None:
        if self._find(uid, sandbox_id) is not None:
            raise runtime.superseded(f"sandbox {sandbox_id}")

    def _find(self, uid: str, sandbox_id: str) -> bool | None:
        key = uid, sandbox_id
        return self._latest.get(key, self._earlier.get(key)) if sandbox_id else None


def _overrides(given: api.Assignment, held: ContainerReport) -> api.Resources:
    cpuset = "" if given.inherits_cpuset and not held.cpuset else given.widest_cpuset
    lifts_or_puts_back = given.exclusive or (held.lifted and given.cpu_quota > 0)
    return api.Resources(cpuset=cpuset, cpu_quota=given.cpu_quota if lifts_or_puts_back else 0)


def _needs_update(given: api.Assignment, overrides: api.Resources, held: ContainerReport) -> bool:
    if overrides.cpu_quota not in (
        0,
        NO_QUOTA if held.lifted else held.resources.quota or NO_QUOTA,
    ):
        return True
    # The pool changes with every pinned pod. Following it is left to the daemon's own writes.
    own = CpuSet.parse(given.exclusive_cpus)
    is_fixed = own and not (given.shared_cpus and own <= held.cpuset)
    follows_pool = held.cpuset and not (is_fixed or given.inherits_cpuset)
    return not follows_pool and overrides.cpuset not in ("", str(held.cpuset))


def _readable(
    messages: Iterable[_Message], read: Callable[[_Message], _Report]
) -> Iterator[_Report]:
    """Skip what is not a kubelet's, such as a sandbox made by hand: the rest must catch up."""
    for message in messages:
        try:
            yield read(message)
        except InputError as error:
            _log.warning("ignored in Synchronize", cause=str(error))
