"""The API server: watches of NodeLedgers and Pending pods, and Bindings and retries."""

import asyncio
import gc
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, Final, NoReturn

import msgspec
import structlog
from httpx2 import AsyncClient, HTTPError

from ..apiserver.connection import ApiConnection, ApiError, Item, check, watch_items
from ..cpumanager.cpuset import CpuSet
from ..kube.errors import InputError
from ..kube.node_ledger import GROUP, PLANNED_CPUS, PLURAL, STALE_SECONDS, VERSION, Status
from ..kube.parse.pods import pod_from_json
from ..kube.pod import Pod
from ..proto.outage import cause_of
from ..state.published import read_published
from .extender import Extender
from .metrics import ExtenderMetrics
from .node import Request

log = structlog.get_logger()

RETRIED_AT: Final = "corelet/retried-at"
"""Any change to a pod makes the scheduler try it again."""

_NODE_LEDGERS: Final = f"apis/{GROUP}/{VERSION}/{PLURAL}"
_PODS: Final = "api/v1/pods"
_PENDING: Final = {"fieldSelector": "status.phase=Pending"}
"""A pod that runs is in its node's object, so most of a cluster's pods are never fetched."""
_PAGE: Final = 100


class BindError(Exception):
    """The scheduler then binds the pod by itself."""


class _State(StrEnum):
    CURRENT = "current"
    STALE = "stale"
    UNREADABLE = "unreadable"
    EMPTY = "empty"


@dataclass(slots=True)
class _Seen:
    heartbeat: datetime | None
    stale_at: float
    contents: int | None = None
    """A hash, so that a mere heartbeat leaves the node's verdicts in place."""
    state: _State = _State.EMPTY


class ApiWatcher:
    def __init__(
        self, kubeconfig: Path | None, extender: Extender, metrics: ExtenderMetrics
    ) -> None:
        self._connection = ApiConnection(kubeconfig, "the API server")
        self._extender, self._metrics = extender, metrics
        self._client: AsyncClient | None = None
        self._seen: dict[str, _Seen] = {}
        self.problem = "NodeLedgers and pods have not been listed yet."
        """Why the extender is not ready, if it is not."""
        for state in _State:
            metrics.nodes.labels(state).set_function(partial(self._count, state))

    async def run(self) -> None:
        await asyncio.gather(self._connection.run(self._work, self._lost), self._keep_time())

    async def bind(self, namespace: str, name: str, uid: str, node: str, cpus: CpuSet) -> None:
        if self._client is None or self._client.is_closed:
            raise BindError("there is no connection to the API server")
        metadata: dict[str, Any] = {"namespace": namespace, "name": name, "uid": uid}
        if cpus:  # The API server copies them to the pod.
            metadata["annotations"] = {PLANNED_CPUS: str(cpus)}
        binding = {"metadata": metadata, "target": {"kind": "Node", "name": node}}
        try:
            path = f"api/v1/namespaces/{namespace}/pods/{name}/binding"
            await check(await self._client.post(path, json=binding))
        except (ApiError, HTTPError) as error:
            raise BindError(cause_of(error)) from None

    def _work(self, client: AsyncClient) -> list[Coroutine[Any, Any, None]]:
        return [self._follow(client)]

    async def _lost(self) -> None:
        """What is known stays in use until it is stale."""
        self.problem = f"Cannot watch {PLURAL}.{GROUP} and pods. The log has the cause."

    async def _follow(self, client: AsyncClient) -> None:
        self._client = client
        # Pods first: one that starts to run in between is then in both lists, and not in neither.
        pods_version = await self._list_pods(client)
        nodes_version = await self._list_nodes(client)
        gc.unfreeze()  # A cycle that was frozen while in use goes only now.
        _collect_new_garbage()
        self.problem = ""
        self._connection.outage.over()
        self._extender.set_watching(True)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._watch_pods(client, pods_version))
                group.create_task(self._watch_nodes(client, nodes_version))
                group.create_task(self._retry_pods(client))
        finally:
            self._extender.set_watching(False)

    async def _list_pods(self, client: AsyncClient) -> str:
        gone = self._extender.pod_uids()

        def see(item: Item) -> None:
            gone.discard(item["metadata"]["uid"])
            self._see_pod(item, is_listed=True)

        version = await _list_in_pages(client, _PODS, see, **_PENDING)
        for uid in gone:
            self._extender.pod_left(uid)
        return version

    async def _list_nodes(self, client: AsyncClient) -> str:
        gone = set(self._seen)

        def see(item: Item) -> None:
            gone.discard(item["metadata"]["name"])
            self._see_node(item)

        version = await _list_in_pages(client, _NODE_LEDGERS, see)
        for name in gone:
            self._forget_node(name)
        return version

    async def _watch_pods(self, client: AsyncClient, version: str) -> None:
        async for change, item in watch_items(client, _PODS, version, **_PENDING):
            if change == "DELETED":
                self._extender.pod_left(item["metadata"]["uid"])
            else:
                self._see_pod(item, is_listed=False)

    async def _watch_nodes(self, client: AsyncClient, version: str) -> None:
        async for change, item in watch_items(client, _NODE_LEDGERS, version):
            if change == "DELETED":
                self._forget_node(item["metadata"]["name"])
            else:
                self._see_node(item)

    def _see_pod(self, item: Item, *, is_listed: bool) -> None:
        metadata, node = item["metadata"], item["spec"].get("nodeName")
        conditions = item.get("status", {}).get("conditions", ())
        waits = is_listed and any(each.get("reason") == "Unschedulable" for each in conditions)
        if "deletionTimestamp" in metadata:
            self._extender.pod_left(metadata["uid"])
        elif node or waits:
            try:
                request = Request(pod_from_json(msgspec.json.encode(item).decode()))
            except InputError as error:
                log.warning("cannot read a pod", uid=metadata["uid"], cause=str(error))
                return
            if node:
                self._extender.pod_bound(request, node)
            else:
                self._extender.pod_found_waiting(request)

    def _see_node(self, item: Item) -> None:
        name, now = item["metadata"]["name"], time.monotonic()
        try:
            status = msgspec.json.decode(msgspec.json.encode(item.get("status")), type=Status)
        except (msgspec.MsgspecError, RecursionError) as error:
            self._seen[name] = _Seen(None, now)
            self._disregard(name, _State.UNREADABLE, f"status: {error}")
            return
        seen = self._seen.setdefault(name, _Seen(None, now))
        if status.heartbeat is not None and status.heartbeat != seen.heartbeat:
            # A node's clock may be wrong, so it counts only until the node is seen to write again.
            is_first = seen.heartbeat is None
            age = max(0, time.time() - status.heartbeat.timestamp()) if is_first else 0
            seen.heartbeat, seen.stale_at = status.heartbeat, now + STALE_SECONDS - age
        if seen.stale_at <= now:
            self._disregard_as_stale(name)
        elif (contents := hash((bytes(status.ledger), status.refused))) != seen.contents:
            self._read_node(name, status)
            seen.contents = contents

    def _read_node(self, name: str, status: Status) -> None:
        if bytes(status.ledger) == b"null":
            self._disregard(name, _State.EMPTY, status.message or "it has no ledger")
            return
        try:
            published = read_published(bytes(status.ledger))
        except InputError as error:
            self._disregard(name, _State.UNREADABLE, str(error))
        else:
            self._seen[name].state = _State.CURRENT
            self._extender.node_published(name, published, frozenset(status.refused))

    def _disregard_as_stale(self, name: str) -> None:
        if self._seen[name].state is not _State.STALE:
            self._disregard(name, _State.STALE, f"no heartbeat for {STALE_SECONDS} s")

    def _disregard(self, name: str, state: _State, cause: str) -> None:
        log.warning("every pod passes a node", node=name, state=str(state), cause=cause[:1024])
        self._seen[name].state, self._seen[name].contents = state, None
        self._extender.node_published(name, None)

    def _forget_node(self, name: str) -> None:
        self._seen.pop(name, None)
        self._extender.node_published(name, None)

    def _count(self, state: _State) -> int:
        return sum(seen.state is state for seen in self._seen.values())

    async def _keep_time(self) -> NoReturn:
        while True:
            now = time.monotonic()
            for name, seen in self._seen.items():
                if seen.stale_at <= now and seen.state is _State.CURRENT:
                    self._disregard_as_stale(name)
            self._extender.expire()
            _collect_new_garbage()
            await asyncio.sleep(1)

    async def _retry_pods(self, client: AsyncClient) -> NoReturn:
        while True:
            began = time.monotonic()
            for pod in self._extender.retries():
                if pod is not None:
                    await self._retry(client, pod)
                else:  # The scheduler's calls get at least half of the time.
                    await asyncio.sleep(time.monotonic() - began)
                began = time.monotonic()
            await self._extender.has_work.wait()

    async def _retry(self, client: AsyncClient, pod: Pod) -> None:
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        patch = {"metadata": {"uid": pod.uid, "annotations": {RETRIED_AT: now}}}
        # This takes annotations too, with no right to change what the pod runs.
        path = f"api/v1/namespaces/{pod.namespace}/pods/{pod.name}/status"
        headers = {"Content-Type": "application/merge-patch+json"}
        try:
            await check(await client.patch(path, json=patch, headers=headers))
            self._extender.retried(pod.uid)
            self._metrics.retries.inc()
        except (ApiError, HTTPError) as error:
            log.warning("cannot have a pod tried again", pod=pod.key, cause=cause_of(error))


def _collect_new_garbage() -> None:
    """To walk the ledgers of thousands of nodes would stall a filter, and they have no cycles."""
    gc.collect()
    gc.freeze()


async def _list_in_pages(
    client: AsyncClient, path: str, see: Callable[[Item], None], **query: str
) -> str:
    """Return the list's version. All at once, a large cluster would take gigabytes and seconds."""
    while True:
        response = await client.get(path, params={"limit": _PAGE, **query})
        if response.status_code == HTTPStatus.NOT_FOUND:
            remedy = "apply `corelet scheduler --print manifests`, with a --namespace that exists"
            raise ApiError(f"{path} is not served: {remedy}")
        await check(response)
        page = msgspec.json.decode(response.content)
        for item in page["items"] or ():
            see(item)
            await asyncio.sleep(0)
        query["continue"] = page["metadata"].get("continue", "")
        if not query["continue"]:
            return str(page["metadata"]["resourceVersion"])
