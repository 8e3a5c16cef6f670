"""The NRI plugin: translates a runtime's events for the core, and its answers back."""

import asyncio
import contextlib
import re
from collections.abc import Callable
from typing import Final, NoReturn

import grpc
import structlog
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError, Message

from ..cpumanager.cpuset import NO_CPUS
from ..proto.nri import nri_pb2 as nri
from ..proto.outage import Outage, cause_of
from ..proto.v1 import resource_manager_pb2 as api
from .core import Core
from .errors import CallError, RuntimeAwayError
from .inventory import Sandbox
from .overrides import MOUNT_POINT, Overrides
from .session import Session
from .ttrpc import ProtocolError

log = structlog.get_logger()

_EVENTS: Final = {
    "RunPodSandbox": nri.EVENT_RUN_POD_SANDBOX,
    "StopPodSandbox": nri.EVENT_STOP_POD_SANDBOX,
    "RemovePodSandbox": nri.EVENT_REMOVE_POD_SANDBOX,
    "CreateContainer": nri.EVENT_CREATE_CONTAINER,
    "PostStartContainer": nri.EVENT_POST_START_CONTAINER,
    "UpdateContainer": nri.EVENT_UPDATE_CONTAINER,
    "PostUpdateContainer": nri.EVENT_POST_UPDATE_CONTAINER,
    "StopContainer": nri.EVENT_STOP_CONTAINER,
    "RemoveContainer": nri.EVENT_REMOVE_CONTAINER,
}
_SHOW_WHAT_RUNS: Final = (
    nri.EVENT_POST_START_CONTAINER,
    nri.EVENT_UPDATE_CONTAINER,
    nri.EVENT_POST_UPDATE_CONTAINER,
)
_POD_RESIZES_SINCE: Final = {"containerd": (2, 2), "v2": (2, 2), "cri-o": (1, 34)}
"""An older runtime rejects a plugin that asks for them. Some releases of containerd say "v2"."""
_REGISTRATION: Final = nri.RegisterPluginRequest(plugin_name="corelet", plugin_idx="10")

_USUAL_TIMEOUT_MS: Final = 2000
_SHARE_OF_TIMEOUT: Final = 0.75
"""A runtime drops a plugin that is late and goes ahead unpinned, so an error must come sooner."""
_SAFE_SHARE_OF_TIMEOUT: Final = 0.9
"""An answer that is sent by then has time to be read."""
_REGISTRATION_SECONDS: Final = 10.0
_UPDATE_SECONDS: Final = 10.0
_RETRY_SECONDS: Final = 0.25
_LONGEST_PAUSE: Final = 60.0


Connect = Callable[[], contextlib.AbstractAsyncContextManager[Session]]
WatchProcess = Callable[[int], Callable[[], bool] | None]
"""Takes a PID, and returns a test of whether that process still runs, or None if it is not seen."""


class _ListAgainError(Exception):
    """Ends a connection, since a new one is the only way to a new listing."""


class Plugin:
    def __init__(
        self, core: Core, connect: Connect, address: str, watch_process: WatchProcess
    ) -> None:
        self._core = core
        self._connect = connect
        self._watch_process = watch_process
        self._outage = Outage("the runtime", address)
        self._timeout = _USUAL_TIMEOUT_MS / 1000
        self._sandboxes_have_processes = True
        self._configured_at = 0.0
        self._listing = nri.SynchronizeRequest()
        self._listing_deadline: float | None = None
        self._synchronized = False
        self._answered_listing = asyncio.Event()
        self._heard_event = False
        self._late_pause = _RETRY_SECONDS
        self._inherited: list[tuple[Sandbox, Callable[[], bool]]] = []
        self._may_have_stopped = asyncio.Event()
        self._updating: dict[str, nri.Container] = {}
        """By id, as they were before an update that the runtime has yet to confirm."""
        self._calls_under_way = 0

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._core.run(self._refresh))
            while True:
                pause = 0.0  # Containers start unpinned meanwhile.
                try:
                    await self._serve()
                except* _ListAgainError as errors:
                    log.warning("reconnecting to the runtime", cause=cause_of(errors))
                except* (OSError, ProtocolError, DecodeError, CallError) as errors:
                    self._outage.failed(errors)
                    pause = _RETRY_SECONDS
                self._synchronized = self._heard_event = False
                self._answered_listing.clear()
                self._listing, self._listing_deadline = nri.SynchronizeRequest(), None
                await asyncio.sleep(pause)

    async def _refresh(self) -> None:
        """Events keep the inventory current, for as long as they arrive."""
        if not self._synchronized:
            raise RuntimeAwayError("the plugin is not connected")

    async def _serve(self) -> None:
        async with self._connect() as session, asyncio.TaskGroup() as tasks:
            tasks.create_task(session.serve(self._handle))
            tasks.create_task(self._hang_up_if_late())
            async with asyncio.timeout(_REGISTRATION_SECONDS):
                await session.call("RegisterPlugin", _REGISTRATION)
            tasks.create_task(self._notice_silent_stops())
            await self._core.link.relisting.wait()
            await self._hang_up("events may have been missed")

    async def _hang_up_if_late(self) -> None:
        """Before NRI 0.12, a runtime whose Synchronize fails stays connected and sends no event."""
        await self._answered_listing.wait()
        # The request may have lain unread, so all that is known is that it came after Configure.
        if _now() - self._configured_at > self._timeout * _SAFE_SHARE_OF_TIMEOUT:
            await asyncio.sleep(self._late_pause)
            if not self._heard_event:
                self._late_pause = min(self._late_pause * 2, _LONGEST_PAUSE)
                await self._hang_up("the answer to Synchronize may have been late")
        self._late_pause = _RETRY_SECONDS

    async def _hang_up(self, cause: str) -> NoReturn:
        while self._calls_under_way:  # The runtime would go ahead without their answers.
            await asyncio.sleep(_RETRY_SECONDS)
        raise _ListAgainError(cause)

    def _deadline(self) -> float:
        return _now() + self._timeout * _SHARE_OF_TIMEOUT

    async def _handle(self, method: str, payload: bytes) -> Message:
        self._calls_under_way += 1
        self._heard_event |= self._answered_listing.is_set()
        try:
            return await self._dispatch(method, payload)
        finally:
            self._calls_under_way -= 1
            self._may_have_stopped.set()

    async def _dispatch(self, method: str, payload: bytes) -> Message:
        match method:
            case "Configure":
                return self._configure(nri.ConfigureRequest.FromString(payload))
            case "Synchronize":
                return await self._synchronize(nri.SynchronizeRequest.FromString(payload))
            case "Shutdown":
                return Empty()
            case "UpdatePodSandbox":
                resize = nri.UpdatePodSandboxRequest.FromString(payload)
                pod, totals = resize.pod, _resources(resize.linux_resources)
                await self._core.resize_sandbox(pod.uid, pod.id, totals, self._deadline())
                return Empty()
            case "StateChange":
                change = nri.StateChangeEvent.FromString(payload)
                request = nri.EventRequest(pod=change.pod, container=change.container)
                return await self._event(change.event, request)
            case _ if method in _EVENTS:
                return await self._event(_EVENTS[method], nri.EventRequest.FromString(payload))
        raise CallError(grpc.StatusCode.UNIMPLEMENTED, f"method {method}")

    def _configure(self, request: nri.ConfigureRequest) -> nri.ConfigureResponse:
        self._outage.over()
        timeout = request.request_timeout if request.request_timeout > 0 else _USUAL_TIMEOUT_MS
        self._timeout, self._configured_at = timeout / 1000, _now()
        runtime, version = request.runtime_name, request.runtime_version
        self._sandboxes_have_processes = runtime != "cri-o"
        log.info("registered", runtime=runtime, version=version)
        events = list(_EVENTS.values())
        release = tuple(map(int, re.findall(r"[0-9]{1,9}", version)[:2]))
        if runtime in _POD_RESIZES_SINCE and release >= _POD_RESIZES_SINCE[runtime]:
            events.append(nri.EVENT_UPDATE_POD_SANDBOX)
        return nri.ConfigureResponse(events=sum(1 << (event - 1) for event in events))

    async def _synchronize(self, part: nri.SynchronizeRequest) -> nri.SynchronizeResponse:
        # All the parts share one time limit.
        deadline = self._listing_deadline = self._listing_deadline or self._deadline()
        self._listing.MergeFrom(part)
        if part.more:
            return nri.SynchronizeResponse(more=True)
        self._take_stock(self._listing)
        self._listing, self._listing_deadline = nri.SynchronizeRequest(), None
        self._synchronized = True
        await self._core.renew_corrections(deadline)
        self._answered_listing.set()
        return nri.SynchronizeResponse(update=self._take_corrections())

    def _take_stock(self, listing: nri.SynchronizeRequest) -> None:
        sandboxes = {pod.id: sandbox for pod in listing.pods if (sandbox := _sandbox(pod))}
        in_use = NO_CPUS
        for each in sorted(listing.containers, key=self._currency, reverse=True):
            sandbox = sandboxes.get(each.pod_sandbox_id)
            if sandbox and each.name not in sandbox.containers:
                sandbox.containers[each.name] = container = _container(sandbox, each)
                # A kubelet that is interrupted leaves a container created for good.
                abandoned = each.state == nri.CONTAINER_STATE_CREATED and bool(
                    self._core.inventory.is_over(each.id) or sandbox.pinned_cpus(container) & in_use
                )
                container.exited = abandoned or each.state == nri.CONTAINER_STATE_STOPPED
                in_use |= sandbox.pinned_cpus(container)
        # Stopped sandboxes are listed too, with no state: only the lack of a process can tell.
        pids = {pod.id: pod.pid for pod in listing.pods}
        for sandbox in sandboxes.values():
            sandbox.message.unconfirmed = not (pids[sandbox.id] or sandbox.live_names)
        stopped = {
            each.id: each
            for each in sandboxes.values()
            if each.message.unconfirmed and self._sandboxes_have_processes
        }
        rest = [each for each in sandboxes.values() if each.id not in stopped]
        self._core.inventory.replace(rest, not_running=stopped)
        self._inherited, self._updating = [], {}
        for sandbox in self._core.inventory:
            if is_running := self._watch_process(pids[sandbox.id]):
                self._inherited.append((sandbox, is_running))

    def _currency(self, container: nri.Container) -> tuple[bool, bool, bool]:
        stopped = container.state == nri.CONTAINER_STATE_STOPPED
        runs = not stopped and container.state != nri.CONTAINER_STATE_CREATED
        return runs, not stopped, not self._core.inventory.is_over(container.id)

    async def _event(self, event: int, request: nri.EventRequest) -> Message:
        core, deadline = self._core, self._deadline()
        sandbox, container_id = _sandbox(request.pod), request.container.id
        if sandbox and event in _SHOW_WHAT_RUNS:
            is_updated = event == nri.EVENT_POST_UPDATE_CONTAINER
            self._follow(sandbox, request.container, amounts_too=is_updated)
        match event:
            case nri.EVENT_RUN_POD_SANDBOX if sandbox:
                await core.start_sandbox(sandbox, deadline)
            case nri.EVENT_STOP_POD_SANDBOX | nri.EVENT_REMOVE_POD_SANDBOX if sandbox:
                removed = event == nri.EVENT_REMOVE_POD_SANDBOX
                await core.stop_sandbox(sandbox.uid, sandbox.id, deadline, removed=removed)
            case nri.EVENT_CREATE_CONTAINER if sandbox:
                container = _container(sandbox, request.container)
                reply = _adjustment(await core.create_container(sandbox, container, deadline))
                reply.update.extend(await self._corrections(deadline, but=container_id))
                return reply
            case nri.EVENT_UPDATE_CONTAINER if sandbox:
                resources = _resources(request.linux_resources)
                overrides, _ = await core.update_container(container_id, resources, deadline)
                self._expect_update(sandbox, request.container)
                # With no update in the answer, containerd may take the kubelet's to be empty too.
                # No corrections go with it: their listing would show a resize that has yet to be.
                return nri.ContainerUpdates(update=[_update(container_id, overrides)])
            case nri.EVENT_POST_START_CONTAINER | nri.EVENT_POST_UPDATE_CONTAINER:
                self._updating.pop(container_id, None)
                await core.check_container(container_id, deadline)
            case nri.EVENT_STOP_CONTAINER:
                await core.stop_container(container_id, deadline)
                return nri.ContainerUpdates(update=await self._corrections(deadline))
            case nri.EVENT_REMOVE_CONTAINER:
                await core.stop_container(container_id, deadline)
        return Empty()

    def _follow(self, sandbox: Sandbox, container: nri.Container, *, amounts_too: bool) -> None:
        """A creation or update that was under way as the plugin registered is in no listing."""
        inventory, shown = self._core.inventory, _container(sandbox, container)
        is_running = container.state == nri.CONTAINER_STATE_RUNNING
        if not is_running or inventory.is_over(sandbox.id, container.id):
            return
        found = inventory.find(container.id)
        if not found or (amounts_too and _amounts(found[1]) != _amounts(shown)):
            inventory.adopt(sandbox, shown)
            self._core.link.resynchronize()

    def _expect_update(self, sandbox: Sandbox, before: nri.Container) -> None:
        """No event says that an update has failed, and the kubelet may not try it again."""

        def take_back() -> None:
            if self._updating.get(before.id) is before:
                del self._updating[before.id]
                self._follow(sandbox, before, amounts_too=True)

        self._updating[before.id] = before
        asyncio.get_running_loop().call_later(_UPDATE_SECONDS, take_back)

    async def _corrections(self, deadline: float, but: str = "") -> list[nri.ContainerUpdate]:
        """These wait for an event to ride on, since NRI's call for them can deadlock containerd.

        See https://github.com/containerd/containerd/issues/13733.
        """
        if not self._core.has_corrections.is_set():
            return []
        await self._core.renew_corrections(deadline)  # This very event may have changed the pool.
        return self._take_corrections(but)

    def _take_corrections(self, but: str = "") -> list[nri.ContainerUpdate]:
        # CRI-O would fail the whole event, or drop the plugin, for one that fails.
        corrections = self._core.take_corrections(but).items()
        return [_update(*each, ignore_failure=True) for each in corrections]

    async def _notice_silent_stops(self) -> None:
        """containerd sends no StopPodSandbox for a sandbox that is older than its own process."""
        while await self._may_have_stopped.wait():
            idle = [each for each in self._inherited if not each[0].live_names]
            if not idle:
                self._may_have_stopped.clear()
            for sandbox, is_running in idle:
                if not is_running():
                    self._inherited = [each for each in self._inherited if each[0] is not sandbox]
                    await self._core.stop_sandbox(sandbox.uid, sandbox.id, self._deadline())
            await asyncio.sleep(_RETRY_SECONDS)


def _now() -> float:
    return asyncio.get_running_loop().time()


def _sandbox(pod: nri.PodSandbox) -> Sandbox | None:
    message = api.Sandbox(
        id=pod.id,
        pod_uid=pod.uid,
        namespace=pod.namespace,
        name=pod.name,
        cgroup_parent=pod.linux.cgroup_parent,
        resources=_resources(pod.linux.pod_resources),
        overhead=_resources(pod.linux.pod_overhead),
    )
    return Sandbox.of(message, pod.labels, pod.annotations)


def _container(sandbox: Sandbox, container: nri.Container) -> api.Container:
    return sandbox.container(container.id, container.name, _resources(container.linux.resources))


def _amounts(container: api.Container) -> tuple[int, int]:
    return container.resources.cpu_shares, container.resources.cpu_quota


def _resources(resources: nri.LinuxResources) -> api.Resources:
    largest = (1 << 63) - 1  # NRI's numbers are unsigned, and ours are not.
    return api.Resources(
        cpu_shares=min(resources.cpu.shares.value, largest),
        cpu_quota=resources.cpu.quota.value,
        cpu_period=min(resources.cpu.period.value, largest),
        memory_limit=resources.memory.limit.value,
        cpuset=resources.cpu.cpus,
    )


def _linux(overrides: Overrides) -> nri.LinuxResources:
    quota = nri.OptionalInt64(value=overrides.quota) if overrides.quota else None
    return nri.LinuxResources(cpu=nri.LinuxCPU(cpus=overrides.cpuset, quota=quota))


def _adjustment(overrides: Overrides) -> nri.CreateContainerResponse:
    reply = nri.CreateContainerResponse()
    if any(overrides):
        reply.adjust.linux.resources.CopyFrom(_linux(overrides))
    for name, value in overrides.environment.items():
        reply.adjust.env.add(key=name, value=value)
    if overrides.folder:
        options = ("bind", "ro", "nosuid", "nodev", "noexec")
        reply.adjust.mounts.add(
            destination=MOUNT_POINT, type="bind", source=overrides.folder, options=options
        )
    return reply


def _update(
    container_id: str, overrides: Overrides, *, ignore_failure: bool = False
) -> nri.ContainerUpdate:
    linux = nri.LinuxContainerUpdate(resources=_linux(overrides))
    return nri.ContainerUpdate(
        container_id=container_id, linux=linux, ignore_failure=ignore_failure
    )
