"""The CRI proxy: tells the core of the few calls that matter, and edits two of them.

Unlike NRI, CRI has the runtime choose an id only as it answers, so sandboxes and containers are
announced to the core twice. When a call fails, what became of it is learnt from a fresh listing.
"""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator
from copy import copy
from functools import partial
from typing import Any, Final, NoReturn

import grpc
import structlog
from google.protobuf.message import DecodeError, Message

from ..proto.cri import cri_pb2 as cri
from ..proto.outage import Outage, cause_of
from ..proto.v1 import resource_manager_pb2 as api
from .core import Core
from .cri import SERVICE, Call, Runtime, linux_of, resources_of, sandbox_of
from .errors import CallError, RuntimeAwayError
from .inventory import Sandbox
from .overrides import MOUNT_POINT, Overrides
from .relay import Forward, Hook
from .turns import Turn

log = structlog.get_logger()

_PATIENCE_SECONDS: Final = 3.0
_NO_ANSWER: Final = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
_POLLED: Final = ("ListPodSandbox", "ListContainers", "ListPodSandboxStats", "ListContainerStats")
"""The kubelet's constant lists. Known to be unary, they need not be relayed as streams."""


class Send:
    """Forwards a request: the very bytes that came, unless a hook has edited it."""

    def __init__(self, data: bytes, request: Message, forward: Forward) -> None:
        self._data = data
        self._request = request
        self._forward = forward

    async def __call__(self, *, edited: bool = False) -> bytes:
        return await self._forward(self._request.SerializeToString() if edited else self._data)


class Proxy:
    def __init__(self, core: Core, call: Call, address: str) -> None:
        self._core = core
        self._runtime = Runtime(call)
        self._outage = Outage("the runtime", address)
        self._uids: dict[str, str] = {}
        """By sandbox id, stopped ones included: the call that removes one gives nothing else."""
        self._under_way: Counter[str] = Counter()
        self._touched: set[str] = set()
        """The pods of which the listing in progress may be out of date."""
        self._unsure: set[str] = set()
        """The containers with an update that failed, and yet may have taken effect."""
        self._updates: list[Turn] = []
        """By container, so that a correction never lands on top of a later resize."""

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._send_corrections())
            tasks.create_task(self._list_when_due())
            await self._core.run(self._refresh)

    def hooks(self) -> dict[str, Hook]:
        """By path. Other methods go straight to the runtime."""
        methods: dict[str, tuple[type[Message], Callable[..., Awaitable[bytes]]]] = {
            "RunPodSandbox": (cri.RunPodSandboxRequest, self._run_sandbox),
            "StopPodSandbox": (cri.PodSandboxRequest, partial(self._stop_sandbox, removed=False)),
            "RemovePodSandbox": (cri.PodSandboxRequest, partial(self._stop_sandbox, removed=True)),
            "UpdatePodSandboxResources": (cri.UpdatePodSandboxResourcesRequest, self._resize),
            "CreateContainer": (cri.CreateContainerRequest, self._create_container),
            "StartContainer": (cri.ContainerRequest, self._start_container),
            "UpdateContainerResources": (cri.UpdateContainerResourcesRequest, self._update),
            "StopContainer": (cri.ContainerRequest, self._stop_container),
            "RemoveContainer": (cri.ContainerRequest, self._stop_container),
        }
        hooks: dict[str, Hook] = dict.fromkeys(_POLLED, lambda data, forward: forward(data))
        hooks |= {name: partial(_hook, *method) for name, method in methods.items()}
        hooks["RestorePod"] = self._restore
        return {SERVICE + name: hook for name, hook in hooks.items()}

    async def _run_sandbox(self, request: cri.RunPodSandboxRequest, send: Send) -> bytes:
        sandbox = sandbox_of("", request.config)
        if sandbox is None:
            return await send()
        with self._working_on(sandbox.uid):
            await self._core.start_sandbox(sandbox, _deadline())
            reply = await send()
            sandbox.message.id = cri.RunPodSandboxResponse.FromString(reply).pod_sandbox_id
            self._uids[sandbox.id] = sandbox.uid
            await self._core.report_sandbox(sandbox, _deadline())
            return reply

    async def _stop_sandbox(
        self, request: cri.PodSandboxRequest, send: Send, *, removed: bool
    ) -> bytes:
        sandbox_id = request.pod_sandbox_id
        uid = self._uids.get(sandbox_id, "")
        with self._working_on(uid):
            reply = await send()
            if uid:
                await self._core.stop_sandbox(uid, sandbox_id, _deadline(), removed=removed)
            else:
                self._core.inventory.stop_sandbox(uid, sandbox_id)
                self._core.link.resynchronize()
            return reply

    async def _resize(self, request: cri.UpdatePodSandboxResourcesRequest, send: Send) -> bytes:
        # The kubelet writes the pod's cgroup next, whatever the runtime answers.
        sandbox_id, totals = request.pod_sandbox_id, resources_of(request.resources)
        await self._core.link.prepare(deadline := _deadline())
        with self._working_on(uid := self._uids.get(sandbox_id, "")):
            await self._core.resize_sandbox(uid, sandbox_id, totals, deadline)
        return await send()

    async def _restore(self, data: bytes, forward: Forward) -> bytes:
        """This makes a sandbox and its containers in one call, so only a listing shows them."""
        with self._working_on(""):
            reply = await forward(data)
        await self._core.link.catch_up(_deadline())
        return reply

    async def _create_container(self, request: cri.CreateContainerRequest, send: Send) -> bytes:
        sandbox = sandbox_of(request.pod_sandbox_id, request.sandbox_config)
        if sandbox is None:
            return await send()
        config = request.config
        resources = resources_of(config.linux.resources)
        with self._working_on(sandbox.uid):
            self._uids[sandbox.id] = sandbox.uid
            container = sandbox.container("", config.metadata.name, resources)
            if await self._runs_already(sandbox, container):
                self._core.refuse_late_call(sandbox)
            overrides = await self._core.create_container(sandbox, container, _deadline())
            if any(overrides):
                config.linux.resources.MergeFrom(linux_of(overrides))
            for name, value in overrides.environment.items():
                config.envs.add(key=name, value=value.encode())
            if overrides.folder:
                config.mounts.add(
                    container_path=MOUNT_POINT,
                    host_path=overrides.folder,
                    readonly=True,
                    selinux_relabel=True,
                )
            reply = await send(edited=any(overrides))
            container.id = cri.CreateContainerResponse.FromString(reply).container_id
            await self._core.name_container(sandbox, container, overrides, _deadline())
            return reply

    async def _start_container(self, request: cri.ContainerRequest, send: Send) -> bytes:
        reply = await send()
        await self._core.check_container(request.container_id, _deadline())
        return reply

    async def _update(self, request: cri.UpdateContainerResourcesRequest, send: Send) -> bytes:
        async with Turn(request.container_id, self._updates):
            return await self._update_in_turn(request, send)

    async def _update_in_turn(
        self, request: cri.UpdateContainerResourcesRequest, send: Send
    ) -> bytes:
        container_id = request.container_id
        await self._core.link.prepare(deadline := _deadline())
        found = self._core.inventory.find(container_id)
        if found is None:
            with self._working_on(""):
                reply = await send()
            self._core.link.resynchronize()
            return reply
        sandbox, container = found
        before = copy(container)
        update, previous = partial(self._core.update_container, container_id), api.Resources()
        with self._working_on(sandbox.uid):
            try:
                overrides, previous = await update(resources_of(request.linux), deadline)
                request.linux.MergeFrom(linux_of(overrides))
                reply = await send(edited=any(overrides))
            except BaseException as error:
                if isinstance(error, grpc.aio.AioRpcError) and error.code() not in _NO_ANSWER:
                    previous.memory_limit = before.resources.memory_limit
                    with contextlib.suppress(CallError):  # The listing then shows a conflict.
                        await update(previous, _deadline())
                container.resources.CopyFrom(before.resources)
                container.lifted_cpu_quota = before.lifted_cpu_quota
                self._unsure.add(container_id)  # Even if refused: a proxy before may have sent it.
                raise
            await self._core.check_container(container_id, _deadline())
            return reply

    async def _stop_container(self, request: cri.ContainerRequest, send: Send) -> bytes:
        reply = await send()
        await self._core.stop_container(request.container_id, _deadline())
        return reply

    async def _runs_already(self, sandbox: Sandbox, new: api.Container) -> bool:
        """Note exits on the way. No call marks one, yet the new container may need its CPUs."""
        known = self._core.inventory.get(sandbox.uid) or sandbox
        had_namesake = new.name in known.live_names
        running = set()
        if had_namesake or sandbox.whole_cpus(new.resources):
            with contextlib.suppress(grpc.aio.AioRpcError):
                for container in await self._runtime.containers(sandbox.id):
                    if container.state == cri.CONTAINER_EXITED:
                        await self._core.stop_container(container.id, _deadline())
                    elif container.state == cri.CONTAINER_RUNNING:
                        running.add(container.metadata.name)
        return had_namesake and new.name in running

    @contextlib.contextmanager
    def _working_on(self, uid: str) -> Iterator[None]:
        self._under_way[uid] += 1
        self._touched.add(uid)
        try:
            yield
        except CallError:
            raise  # Ours: the runtime was never asked.
        except BaseException:
            self._core.link.resynchronize()
            raise
        finally:
            self._under_way -= Counter([uid])

    async def _refresh(self) -> None:
        self._touched = set(self._under_way)
        try:
            listed = await self._runtime.sandboxes()
            containers = defaultdict(list)
            for container in await self._runtime.containers():
                containers[container.pod_sandbox_id].append(container)
            inspected = await asyncio.gather(
                *(
                    self._runtime.inspect(
                        each, containers[each.id], self._core.inventory, self._unsure
                    )
                    for each in listed
                    if each.state == cri.SANDBOX_READY or _runs(containers[each.id])
                )
            )
        except (grpc.aio.AioRpcError, DecodeError) as error:
            self._outage.failed(error)
            raise RuntimeAwayError(cause_of(error)) from error
        self._outage.over()
        not_ready = [each.id for each in listed if each.state != cri.SANDBOX_READY]
        self._merge([each for each in inspected if each], not_ready)
        self._unsure = set(filter(self._core.inventory.find, self._unsure))
        self._uids = {each.id: each.metadata.uid for each in listed} | {
            each.id: each.uid for each in self._core.inventory
        }

    def _merge(self, listed: list[Sandbox], not_ready: list[str]) -> None:
        """Believe the listing, except where calls have passed through since it was begun."""
        kept = {each.uid: each for each in self._core.inventory if each.uid in self._touched}
        for sandbox in listed:
            if (known := kept.get(sandbox.uid)) and known.id == sandbox.id:
                known.containers = sandbox.containers | known.containers
        rest = [each for each in listed if each.uid not in kept]
        self._core.inventory.replace([*rest, *kept.values()], not_running=not_ready)

    async def _list_when_due(self) -> NoReturn:
        while True:
            await self._core.link.relisting.wait()
            self._core.link.resynchronize()

    async def _send_corrections(self) -> NoReturn:
        while True:
            await self._core.has_corrections.wait()
            for container_id in self._core.to_correct():
                async with Turn(container_id, self._updates):
                    if overrides := self._core.take_correction(container_id):
                        await self._correct(container_id, overrides)

    async def _correct(self, container_id: str, overrides: Overrides) -> None:
        try:
            await self._runtime.update(container_id, overrides)
        except grpc.aio.AioRpcError as error:
            self._unsure.add(container_id)
            log.warning("the runtime did not update a container", cause=cause_of(error))
        # Its CPUs may have changed again while the update was on its way.
        await self._core.check_container(container_id, _deadline())


async def _hook(
    kind: type[Message],
    method: Callable[[Any, Send], Awaitable[bytes]],
    data: bytes,
    forward: Forward,
) -> bytes:
    try:
        request = kind.FromString(data)
    except DecodeError:
        return await forward(data)  # The runtime is the judge of that.
    return await method(request, Send(data, request, forward))


def _runs(containers: list[cri.Container]) -> bool:
    """A sandbox can die before its containers, and their CPUs are not free until they do."""
    return any(container.state == cri.CONTAINER_RUNNING for container in containers)


def _deadline() -> float:
    return asyncio.get_running_loop().time() + _PATIENCE_SECONDS
