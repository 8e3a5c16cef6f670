"""What both shims do at each step of a pod's life, with the daemon or without it.

A deadline is a time on the event loop's clock. By then each method has returned or raised
CallError. The inventory changes straight after a call to the daemon, with no `await` between.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import NoReturn

import grpc
import structlog

from ..proto.v1 import resource_manager_pb2 as api
from .errors import CallError, DaemonAwayError
from .inventory import Inventory, Sandbox
from .link import Link
from .overrides import Overrides, correction_for, last_known, overrides_for
from .specs import Specs

log = structlog.get_logger()

Verdict = api.StartSandboxResponse | api.CreateContainerResponse | api.UpdateContainerResponse


class Core:
    def __init__(self, link: Link, specs: Specs, on_daemon_down: str | None) -> None:
        self.link = link
        self.inventory = Inventory()
        self.has_corrections = asyncio.Event()
        self._specs = specs
        self._on_daemon_down = on_daemon_down
        self._corrections: dict[str, Overrides] = {}

    async def run(self, refresh: Callable[[], Awaitable[None]]) -> NoReturn:
        """Keep the daemon in step. `refresh` updates the inventory or raises RuntimeAwayError."""

        async def synchronize() -> None:
            await refresh()
            await self._synchronize()

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._specs.run())
            await self.link.run(synchronize)

    async def start_sandbox(self, sandbox: Sandbox, deadline: float) -> None:
        """Admit a pod. The proxy calls this again once the runtime has chosen the sandbox's id."""
        with contextlib.suppress(DaemonAwayError):
            request = api.StartSandboxRequest(sandbox=await self._describe(sandbox, deadline))
            async with self.link.turn(deadline) as daemon:
                reply = await daemon.StartSandbox(request)
            self._obey(sandbox, reply)
        self.inventory.add(sandbox)

    async def stop_sandbox(
        self, uid: str, sandbox_id: str, deadline: float, *, removed: bool = False
    ) -> None:
        self.inventory.remove(uid, sandbox_id)
        request = api.StopSandboxRequest(pod_uid=uid, sandbox_id=sandbox_id, removed=removed)
        with contextlib.suppress(DaemonAwayError):
            async with self.link.turn(deadline) as daemon:
                await daemon.StopSandbox(request)

    async def create_container(
        self, sandbox: Sandbox, container: api.Container, deadline: float
    ) -> Overrides:
        """Say how to create a container, whose id may be empty until `name_container`."""
        try:
            described = await self._describe(sandbox, deadline)
            request = api.CreateContainerRequest(
                container=container, sandbox=described, exited_containers=self._exited(sandbox)
            )
            async with self.link.turn(deadline) as daemon:
                reply = await daemon.CreateContainer(request)
            self._obey(sandbox, reply)
            overrides = overrides_for(container, reply.assignment)
        except DaemonAwayError as error:
            overrides = self._create_unaided(sandbox, container, error)
        overrides.apply(container)
        self.inventory.add(sandbox).containers[container.name] = container
        return overrides

    async def name_container(self, container: api.Container, deadline: float) -> None:
        """Tell the daemon the id that the runtime has chosen, and so which cgroup is whose."""
        with contextlib.suppress(DaemonAwayError):
            async with self.link.turn(deadline) as daemon:
                await daemon.CreateContainer(api.CreateContainerRequest(container=container))

    async def update_container(
        self, container_id: str, resources: api.Resources, deadline: float
    ) -> Overrides:
        await self.link.prepare(deadline)
        found = self.inventory.find(container_id)
        if found is None:
            self.link.resynchronize()
            return Overrides()
        sandbox, container = found
        updated = sandbox.container(container.id, container.name, container.resources)
        updated.resources.MergeFrom(resources)
        try:
            async with self.link.turn(deadline) as daemon:
                reply = await daemon.UpdateContainer(api.UpdateContainerRequest(container=updated))
            self._obey(sandbox, reply)
            overrides = overrides_for(updated, reply.assignment)
        except DaemonAwayError:
            overrides = last_known(self.link, sandbox, updated)
        overrides.apply(updated)
        container.resources.CopyFrom(updated.resources)
        self._corrections.pop(container_id, None)
        return overrides

    async def check_container(self, container_id: str, deadline: float) -> None:
        """Have the daemon check the cgroups of a container that was just started or updated."""
        if found := self.inventory.find(container_id):
            with contextlib.suppress(DaemonAwayError):
                async with self.link.turn(deadline) as daemon:
                    await daemon.StartContainer(api.StartContainerRequest(container=found[1]))

    async def stop_container(self, container_id: str, deadline: float) -> None:
        found = self.inventory.find(container_id)
        if found and not found[1].exited:
            found[1].exited = True
            with contextlib.suppress(DaemonAwayError):
                async with self.link.turn(deadline) as daemon:
                    await daemon.StopContainer(api.StopContainerRequest(container=found[1]))

    def take_corrections(self) -> dict[str, Overrides]:
        """Return, by container id, the updates that the runtime needs after a synchronisation.

        The daemon has already put their cgroups right. These keep the runtime from undoing that.
        """
        taken = {}
        for container_id, overrides in self._corrections.items():
            found = self.inventory.find(container_id)
            if found and not found[1].exited:
                overrides.apply(found[1])
                taken[container_id] = overrides
        self._corrections = {}
        self.has_corrections.clear()
        return taken

    async def _synchronize(self) -> None:
        described = await self._specs.describe_all(list(self.inventory))

        def snapshot() -> api.SynchronizeRequest:
            request = api.SynchronizeRequest()
            for sandbox in self.inventory:
                request.sandboxes.append(described.get((sandbox.uid, sandbox.id), sandbox.message))
                request.containers.extend(sandbox.containers.values())
            return request

        assignments = (await self.link.synchronize(snapshot)).assignments
        self._corrections = {
            container.id: overrides
            for sandbox in self.inventory
            for container in sandbox.containers.values()
            if container.id and container.id in assignments
            if (overrides := correction_for(container, assignments[container.id]))
        }
        if self._corrections:
            self.has_corrections.set()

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

    def _obey(self, sandbox: Sandbox, verdict: Verdict) -> None:
        if verdict.admitted:
            return
        log.warning("refused", pod=sandbox.key, reason=verdict.reason, message=verdict.message)
        self._specs.report(sandbox, verdict.reason, verdict.message)
        if not sandbox.essential:
            text = f"corelet: {verdict.reason}: {verdict.message}"
            raise CallError(grpc.StatusCode.RESOURCE_EXHAUSTED, text)
        # It runs all the same. The daemon then lists it under conflicts until it can be pinned.
        self.link.resynchronize()

    def _create_unaided(
        self, sandbox: Sandbox, container: api.Container, error: DaemonAwayError
    ) -> Overrides:
        if sandbox.whole_cpus(container.resources):
            policy = self._on_daemon_down or self.link.settings.on_daemon_down
            may_start = sandbox.essential or policy == "open"
            log.warning(
                "starting without the daemon" if may_start else "waiting for the daemon",
                pod=sandbox.key,
                container=container.name,
                cause=str(error),
            )
            if not may_start:
                text = f"corelet: exclusive CPUs need the daemon, but {error}"
                raise CallError(grpc.StatusCode.UNAVAILABLE, text)
        return last_known(self.link, sandbox, container)
