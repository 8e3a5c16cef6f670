"""What both shims do at each step of a pod's life, with the daemon or without it.

A deadline is a time on the event loop's clock. By then each method has returned or raised
CallError. The inventory changes straight after a call to the daemon, with no `await` between.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from copy import copy
from typing import TYPE_CHECKING, Final, NoReturn

import grpc
import structlog

from ..proto.v1 import resource_manager_pb2 as api
from .errors import CallError, DaemonAwayError
from .inventory import Inventory, Sandbox
from .link import Link
from .overrides import LastKnown, Overrides
from .specs import Specs

if TYPE_CHECKING:
    from ..proto.v1.resource_manager_pb2_grpc import ResourceManagerAsyncStub as Daemon

log = structlog.get_logger()

Verdict = api.StartSandboxResponse | api.CreateContainerResponse | api.UpdateContainerResponse

_SUPERSEDED: Final = "Superseded"


class Core:
    def __init__(
        self, link: Link, specs: Specs, on_daemon_down: str | None, own_namespace: str | None = None
    ) -> None:
        self.link = link
        self.inventory = Inventory()
        self.has_corrections = asyncio.Event()
        self._specs = specs
        self._on_daemon_down = on_daemon_down
        self._own_namespace = own_namespace
        self._last_known = LastKnown(link, self.inventory)
        self._corrections: dict[str, Overrides] = {}

    async def run(self, refresh: Callable[[], Awaitable[None]]) -> NoReturn:
        """Keep the daemon in step. `refresh` updates the inventory or raises RuntimeAwayError."""

        async def synchronize() -> None:
            await refresh()
            await self._synchronize()

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._specs.run())
            await self.link.run(synchronize, self._report_conflict)

    async def start_sandbox(self, sandbox: Sandbox, deadline: float) -> None:
        """Admit a pod, whose sandbox's id may be empty until `report_sandbox`."""
        if self.inventory.is_over(sandbox.id):
            return self.refuse_late_call(sandbox)
        if self._needs_no_answer(sandbox):
            return await self.report_sandbox(sandbox, deadline)
        with contextlib.suppress(DaemonAwayError):
            request = api.StartSandboxRequest(sandbox=await self._describe(sandbox, deadline))
            async with self.link.turn(sandbox.uid, deadline) as daemon:
                reply = await daemon.StartSandbox(self.link.numbered(request))
            if reply.reason == _SUPERSEDED:
                return self.refuse_late_call(sandbox)
            self._obey(sandbox, reply)
        return self.inventory.add(sandbox)

    async def report_sandbox(self, sandbox: Sandbox, deadline: float) -> None:
        """Tell the daemon of a sandbox that runs whatever the answer."""

        async def news(daemon: "Daemon") -> None:
            request = api.StartSandboxRequest(sandbox=await self._specs.describe_now(sandbox))
            if not (await daemon.StartSandbox(self.link.numbered(request))).admitted:
                self.link.resynchronize()

        await self.link.tell(sandbox.uid, news, deadline)
        self.inventory.add(sandbox)

    async def resize_sandbox(
        self, uid: str, sandbox_id: str, totals: api.Resources, deadline: float
    ) -> None:
        await self.link.prepare(deadline)
        sandbox = self.inventory.get(uid)
        if sandbox is not None and sandbox.id == sandbox_id:
            sandbox.resize(totals)
            with contextlib.suppress(DaemonAwayError):
                async with self.link.turn(uid, deadline) as daemon:
                    await daemon.UpdateSandbox(
                        self.link.numbered(api.UpdateSandboxRequest(sandbox=sandbox.message))
                    )

    async def stop_sandbox(
        self, uid: str, sandbox_id: str, deadline: float, *, removed: bool = False
    ) -> None:
        self.inventory.stop_sandbox(uid, sandbox_id)
        request = api.StopSandboxRequest(pod_uid=uid, sandbox_id=sandbox_id, removed=removed)
        with contextlib.suppress(DaemonAwayError):
            async with self.link.turn(uid, deadline) as daemon:
                await daemon.StopSandbox(self.link.numbered(request))

    async def create_container(
        self, sandbox: Sandbox, asked: api.Container, deadline: float
    ) -> Overrides:
        """Say how to create a container, whose id may be empty until `name_container`."""
        if self.inventory.is_over(sandbox.id, asked.id):
            return self._late_container(sandbox, asked)
        self.inventory.recall(sandbox)
        if self._needs_no_answer(sandbox) and not asked.resources.cpuset:
            await self._report_container(sandbox, asked, Overrides(), deadline)
            self.inventory.add(sandbox, _created(asked, Overrides()))
            return Overrides()
        try:
            described = await self._describe(sandbox, deadline)
            async with self.link.turn(sandbox.uid, deadline) as daemon:
                request = api.CreateContainerRequest(
                    container=asked, sandbox=described, exited_containers=self._exited(sandbox)
                )
                reply = await daemon.CreateContainer(self.link.numbered(request))
            if reply.reason == _SUPERSEDED:
                return self._late_container(sandbox, asked)
            self._obey(sandbox, reply)
            given = Overrides.of(reply.assignment) if reply.admitted else None
        except DaemonAwayError as error:
            self._hold_back_if_due_cpus(sandbox, asked, error)
            given = None
        overrides = (
            self._last_known.overrides(sandbox, _created(asked, Overrides()))
            if given is None
            else given
        )
        self.inventory.add(sandbox, _created(asked, overrides))
        return overrides

    async def name_container(
        self, sandbox: Sandbox, asked: api.Container, overrides: Overrides, deadline: float
    ) -> None:
        """Tell the daemon the id that the runtime has chosen, and so which cgroup is whose."""
        known = self.inventory.get(sandbox.uid)
        if known is None or known.id != sandbox.id:
            return
        self.inventory.add(known, _created(asked, overrides))
        await self._report_container(known, asked, overrides, deadline)

    async def update_container(
        self, container_id: str, asked: api.Resources, deadline: float
    ) -> tuple[Overrides, api.Resources]:
        """`asked` has only what the kubelet set. Also return the amounts that would take it back.

        Those are the daemon's, since after a restart CRI-O lists what a container was created with.
        """
        previous = api.Resources()
        await self.link.prepare(deadline)
        found = self.inventory.find(container_id)
        if found is None or found[1].exited:
            self.link.resynchronize()
            return Overrides(), previous
        sandbox, held = found
        request = api.UpdateContainerRequest(container=_ids_of(held))
        request.container.resources.cpuset = held.resources.cpuset
        request.container.resources.MergeFrom(asked)
        try:
            async with self.link.turn(sandbox.uid, deadline) as daemon:
                reply = await daemon.UpdateContainer(self.link.numbered(request))
            if reply.reason == _SUPERSEDED:
                return self._late_container(sandbox, held), previous
            self._obey(sandbox, reply)
            previous = reply.previous
            given = Overrides.of(reply.assignment) if reply.admitted else None
        except DaemonAwayError:
            given = None
        runs_on = sandbox.pinned_cpus(held)
        held.resources.MergeFrom(asked)
        overrides = self._last_known.overrides(sandbox, held, runs_on) if given is None else given
        overrides.apply(held)
        self._corrections.pop(container_id, None)
        return overrides, previous

    async def check_container(self, container_id: str, deadline: float) -> None:
        """Have the daemon check the cgroups of a container that was just started or updated."""
        if found := self.inventory.find(container_id):
            request = api.StartContainerRequest(container=_ids_of(found[1]))
            await self.link.tell(
                found[0].uid,
                lambda daemon: daemon.StartContainer(request),
                deadline,
                is_listed=False,
            )

    async def stop_container(self, container_id: str, deadline: float) -> None:
        if stopped := self.inventory.stop_container(container_id):
            request = api.StopContainerRequest(container=_ids_of(stopped))
            await self.link.tell(
                stopped.pod_uid,
                lambda daemon: daemon.StopContainer(self.link.numbered(request)),
                deadline,
            )

    def refuse_late_call(self, sandbox: Sandbox) -> None:
        """Fail a call for something that is over. A listing then shows whether it really is."""
        log.info("late call", pod=sandbox.key, sandbox=sandbox.id)
        self.link.resynchronize()
        self.link.relisting.soon()
        if not self._is_exempt(sandbox):
            text = f"corelet: {_SUPERSEDED}: the sandbox or container has stopped or been replaced"
            raise CallError(grpc.StatusCode.FAILED_PRECONDITION, text)

    async def renew_corrections(self, deadline: float) -> None:
        """Replace the corrections with ones for the ledger as it is now, or else with none."""
        self._corrections = {}
        await self.link.catch_up(deadline)

    def take_corrections(self, but: str = "") -> dict[str, Overrides]:
        """Return, by container id, the updates that the runtime needs after a synchronisation.

        The daemon has already put their cgroups right. These keep the runtime from undoing that.
        """
        self._corrections.pop(but, None)
        taken = {each: self.take_correction(each) for each in self.to_correct()}
        return {container_id: each for container_id, each in taken.items() if each}

    def to_correct(self) -> list[str]:
        self.has_corrections.clear()
        return list(self._corrections)

    def take_correction(self, container_id: str) -> Overrides | None:
        overrides = self._corrections.pop(container_id, None)
        found = self.inventory.find(container_id)
        if overrides is None or found is None or found[1].exited:
            return None
        overrides.apply(found[1])
        return overrides

    async def _synchronize(self) -> None:
        described = await self._specs.describe_all(list(self.inventory))

        def snapshot() -> api.SynchronizeRequest:
            request = api.SynchronizeRequest(warning=self.link.warning)
            for sandbox in (*self.inventory, *self.inventory.unconfirmed):
                request.sandboxes.append(described.get((sandbox.uid, sandbox.id), sandbox.message))
                request.containers.extend(sandbox.containers.values())
            return request

        assignments = (await self.link.synchronize(snapshot)).assignments
        if not self.link.will_resynchronize:  # The runtime may be waiting for that one.
            self._specs.connect()
        self._corrections = {
            container_id: overrides
            for container_id in sorted(assignments)
            if (overrides := Overrides.of(assignments[container_id])).cpuset or overrides.quota
        }
        if self._corrections:
            self.has_corrections.set()
        self._report_late_pins()

    def _report_late_pins(self) -> None:
        """These started while no shim was there, as between two pods of a rollout."""
        for container_id, overrides in self._corrections.items():
            if overrides.exclusive and (found := self.inventory.find(container_id)):
                sandbox, container = found
                if overrides.cpuset and not container.resources.cpuset:
                    message = f"{container.name} started unpinned, and now has {overrides.cpuset}"
                    self._specs.report("pinned late", sandbox.message, "PinnedLate", message)

    def _needs_no_answer(self, sandbox: Sandbox) -> bool:
        """Nothing refuses such a pod, and its QoS tier keeps its containers in the pool."""
        settings = self.link.settings
        may_be_refused = (
            sandbox.guaranteed or sandbox.message.annotations or settings.quota_backstop
        )
        return settings.need_not_wait and not may_be_refused

    async def _report_container(
        self, sandbox: Sandbox, asked: api.Container, overrides: Overrides, deadline: float
    ) -> None:
        """Tell the daemon of a container that is created with these, whatever the answer."""
        request = api.CreateContainerRequest(
            container=asked, exited_containers=self._exited(sandbox)
        )

        async def news(daemon: "Daemon") -> None:
            request.sandbox.CopyFrom(await self._specs.describe_now(sandbox))
            reply = await daemon.CreateContainer(self.link.numbered(request))
            if not reply.admitted or Overrides.of(reply.assignment) != overrides:
                self.link.resynchronize()

        await self.link.tell(sandbox.uid, news, deadline)

    async def _describe(self, sandbox: Sandbox, deadline: float) -> api.Sandbox:
        began = asyncio.get_running_loop().time()
        if not await self.link.prepare(deadline):
            return sandbox.message  # There is nobody to tell, so nothing is worth waiting for.
        return await self._specs.describe(sandbox, began, deadline)

    def _exited(self, sandbox: Sandbox) -> list[str]:
        # A runtime need not list containers that have exited, but the ledger has their names.
        known = self.inventory.get(sandbox.uid)
        names = set(self.link.pods.get(sandbox.uid, api.Pod()).cpus)
        if known is not None and known.id == sandbox.id:
            names = (names | known.containers.keys()) - known.live_names
        return sorted(names)

    def _is_exempt(self, sandbox: Sandbox) -> bool:
        """The control plane or corelet itself may need the pod. Anybody can set a label."""
        own = sandbox.has_own_label and sandbox.message.namespace == self._own_namespace
        return own or sandbox.static

    def _obey(self, sandbox: Sandbox, verdict: Verdict) -> None:
        if verdict.admitted:
            return
        self._specs.report("refused", sandbox.message, verdict.reason, verdict.message)
        if not self._is_exempt(sandbox):
            # The API server hears late, or never, of a container that has started.
            if not (self.inventory.get(sandbox.uid) or sandbox).containers:
                self._specs.hand_back(sandbox.message, verdict.reason)
            text = f"corelet: {verdict.reason}: {verdict.message}"
            raise CallError(grpc.StatusCode.RESOURCE_EXHAUSTED, text)
        # It runs all the same. The daemon then lists it under conflicts until it can be pinned.
        self.link.resynchronize()

    def _report_conflict(self, conflict: api.Conflict) -> None:
        pod = api.Sandbox(
            pod_uid=conflict.pod_uid, namespace=conflict.namespace, name=conflict.name
        )
        self._specs.report("conflict", pod, "PlacementConflict", conflict.message)

    def _late_container(self, sandbox: Sandbox, container: api.Container) -> Overrides:
        self.refuse_late_call(sandbox)
        return self._last_known.overrides(sandbox, container, sandbox.pinned_cpus(container))

    def _hold_back_if_due_cpus(
        self, sandbox: Sandbox, container: api.Container, error: DaemonAwayError
    ) -> None:
        if not sandbox.whole_cpus(container.resources):
            return
        known = self.inventory.get(sandbox.uid)
        has_run = known and known.id == sandbox.id and container.name in known.containers
        may_start = (
            self._is_exempt(sandbox)
            or (self._on_daemon_down or self.link.settings.on_daemon_down) == "open"
            or (has_run and self._last_known.can_restart(sandbox, container.name))
        )
        log.warning(
            "starting without the daemon" if may_start else "waiting for the daemon",
            pod=sandbox.key,
            container=container.name,
            cause=str(error),
        )
        if not may_start:
            text = f"corelet: exclusive CPUs need the daemon, but {error}"
            raise CallError(grpc.StatusCode.UNAVAILABLE, text)


def _created(asked: api.Container, overrides: Overrides) -> api.Container:
    """Return what the runtime holds once it has created the container."""
    held = copy(asked)
    held.created_cpuset = asked.resources.cpuset
    overrides.apply(held)
    return held


def _ids_of(held: api.Container) -> api.Container:
    """Leave the resources out, since the overrides in them are not the kubelet's word."""
    return api.Container(
        id=held.id, pod_uid=held.pod_uid, name=held.name, sandbox_id=held.sandbox_id
    )
