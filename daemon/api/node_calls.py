"""The calls about the node as a whole: its status, its objects, a reload, and its changes."""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Final

import grpc
import msgspec

from ...admission.model.isolation import NIC
from ...admission.model.ledger import Ledger
from ...admission.rules.objects import apply_object, checked_cluster, delete_object
from ...cpumanager.cpuset import CpuSet
from ...isolation.settings import Noise
from ...kube.errors import InputError
from ...kube.node_ledger import Status
from ...kube.parse.objects import object_from_json, object_key
from ...proto.v1 import resource_manager_pb2 as api
from ...state.published import status_of
from ..accounting import Accounting
from ..commit.engine import Engine, Request
from ..commit.writer import Wakeups
from ..reconcile import DriftReconciler
from ..reconfigure import Reconfigurer
from ..telemetry import RecentRefusals
from . import replies
from .calls import Stopping, StreamLimit, Submitter, rpc
from .health import Health
from .shim_contact import ShimContact, shim_settings

_LONGEST_WAIT: Final = 60
_SETTLE_SECONDS: Final = 0.2
"""A change is seldom alone, and the calls that start its containers should have the CPU."""
_NIC_SECONDS: Final = 10
"""Each pod has an interface, so they are too many to list at every change."""


class PodStream:
    """What one reader has been sent. It keeps no queue, so a reader that stalls costs nothing."""

    def __init__(self, engine: Engine, accounting: Accounting, path: replies.PodPath) -> None:
        self._engine = engine
        self._accounting = accounting
        self._path = path
        self._sent = Ledger(engine.ledger.settings)
        self._node: api.WatchPodsResponse | None = None
        """The fields that every message repeats."""

    def poll(self) -> api.WatchPodsResponse | None:
        """Return the next message, if there is anything new. The first has every pod."""
        before, after = self._sent, self._engine.ledger
        node = api.WatchPodsResponse(
            default_cpu_set=str(after.pool),
            shared_cpus=str(after.shared_cpus),
            conflicts=replies.conflict_messages(after),
            unaccounted_pod_uids=self._accounting.uids,
        )
        message = api.WatchPodsResponse(removed_pod_uids=after.departed_since(before))
        changes = after.changes_since(before)
        if after.settings is not before.settings:
            changes = ((before.entries.get(entry.pod.uid), entry) for entry in after.live)
        for old, new in changes:
            if new is not None and new.live:
                pod = replies.pod_message(after, new, self._path)
                if old is None or pod != replies.pod_message(before, old, self._path):
                    message.pods.append(pod)
        is_news = message.pods or message.removed_pod_uids or node != self._node
        self._sent, self._node = after, node
        message.MergeFrom(node)
        return message if is_news else None


class NodeCalls:
    def __init__(
        self,
        *,
        engine: Engine,
        submit: Submitter,
        reconciler: DriftReconciler,
        reconfigurer: Reconfigurer,
        health: Health,
        noise: Noise,
        refusals: RecentRefusals,
        shim: ShimContact,
        accounting: Accounting,
        wakeups: Wakeups,
        path: replies.PodPath,
        driver: str,
        cgroup_version: int | None,
        all_nic_nodes: Callable[[], Mapping[str, CpuSet]],
    ) -> None:
        self._nics_in_period = lru_cache(maxsize=1)(lambda _: tuple(all_nic_nodes().items()))
        self._engine = engine
        self._submit = submit
        self._reconciler = reconciler
        self._reconfigurer = reconfigurer
        self._health = health
        self._noise = noise
        self._refusals = refusals
        self._shim = shim
        self._accounting = accounting
        self._wakeups = wakeups
        self._path = path
        self._status_of = lru_cache(maxsize=1)(partial(replies.status, path=path))
        self._driver = driver
        self._cgroup_version = cgroup_version
        self._streams = StreamLimit()
        self._ledger_calls = StreamLimit()
        self._published: Status | None = None
        self._encoded_status = lru_cache(maxsize=1)(self._encode_status)
        self._closing = False

    @rpc
    def GetStatus(
        self, request: api.GetStatusRequest, context: grpc.ServicerContext
    ) -> api.GetStatusResponse:
        ledger = self._engine.ledger
        status = api.GetStatusResponse()
        status.CopyFrom(self._status_of(ledger))
        status.MergeFrom(replies.object_status(ledger, self._engine.waiting.queue))
        status.cgroup_driver = self._driver
        status.problems.extend(self._health.problems())
        status.noise.extend(self._noise.lines())
        status.refusals.extend(map(replies.refusal_message, self._refusals.newest_first()))
        if not ledger.settings.standalone:
            status.warnings.extend(self._shim.warnings())
            status.shim_contact.CopyFrom(self._shim.message())
            status.shim.CopyFrom(shim_settings(self._reconfigurer.config, self._cgroup_version))
        return status

    @rpc
    def Reload(
        self, request: api.ReloadRequest, context: grpc.ServicerContext
    ) -> api.ReloadResponse:
        reload = partial(self._reconciler.reload, dry_run=request.dry_run)
        return replies.reload_reply(self._submit.run(context, reload))

    def WatchPods(
        self, request: api.WatchPodsRequest, context: grpc.ServicerContext
    ) -> Iterator[api.WatchPodsResponse]:
        self._streams.enter(context)
        context.add_callback(self._wakeups.wake)
        watch = self.watch()
        while True:
            count = self._wakeups.count
            if self._closing or not context.is_active():
                context.abort(grpc.StatusCode.UNAVAILABLE, "the daemon is stopping")
            if (message := watch.poll()) is not None:
                yield message
            self._wakeups.wait(count)

    @rpc
    def AwaitNodeLedger(
        self, request: api.AwaitNodeLedgerRequest, context: grpc.ServicerContext
    ) -> api.AwaitNodeLedgerResponse:
        if not 0 <= request.timeout_seconds <= _LONGEST_WAIT:
            raise InputError(f"timeout_seconds must be from 0 to {_LONGEST_WAIT}")
        self._ledger_calls.enter(context)
        until = time.monotonic() + request.timeout_seconds
        while True:
            count = self._wakeups.count
            if self._closing or not context.is_active():
                raise Stopping("the daemon is stopping")
            status, left = self._published_status(), until - time.monotonic()
            if status != request.status_json or left <= 0:
                return api.AwaitNodeLedgerResponse(status_json=status)
            self._wakeups.wait(count, left)
            time.sleep(_SETTLE_SECONDS)

    def _published_status(self) -> bytes:
        # Refusals first: a pod that is admitted in between is then in both, and not in neither.
        refused = tuple(each.uid for each in self._refusals.newest_first())
        ledger, problems = self._engine.ledger, tuple(self._health.problems())
        return self._encoded_status(ledger, refused, problems, self._nics())

    def _encode_status(
        self,
        ledger: Ledger,
        refused: tuple[str, ...],
        problems: tuple[str, ...],
        nics: tuple[tuple[str, CpuSet], ...],
    ) -> bytes:
        status = status_of(
            ledger, refused=refused, problems=problems, nics=dict(nics), last=self._published
        )
        self._published = status
        return msgspec.json.encode(status)

    def _nics(self) -> tuple[tuple[str, CpuSet], ...]:
        is_allowed = NIC in self._engine.ledger.settings.isolation.allow
        return self._nics_in_period(time.monotonic() // _NIC_SECONDS) if is_allowed else ()

    def watch(self) -> PodStream:
        return PodStream(self._engine, self._accounting, self._path)

    def close_streams(self) -> None:
        self._closing = True
        self._engine.waiting.close()
        self._wakeups.wake()


class ObjectCalls:
    def __init__(self, submit: Submitter) -> None:
        self._submit = submit

    @rpc
    def ApplyObject(
        self, request: api.ApplyObjectRequest, context: grpc.ServicerContext
    ) -> api.ApplyObjectResponse:
        found = object_from_json(request.object_json)
        self._submit.change(context, Request(partial(apply_object, found=found)))
        return api.ApplyObjectResponse()

    @rpc
    def DeleteObject(
        self, request: api.DeleteObjectRequest, context: grpc.ServicerContext
    ) -> api.DeleteObjectResponse:
        key = object_key(request.kind, request.namespace, request.name)
        reply = api.DeleteObjectResponse()

        def change(ledger: Ledger) -> Ledger:
            reply.deleted = key in ledger.cluster.objects
            return delete_object(ledger, key)

        self._submit.change(context, Request(change))
        return reply

    @rpc
    def ReplaceObjects(
        self, request: api.ReplaceObjectsRequest, context: grpc.ServicerContext
    ) -> api.ReplaceObjectsResponse:
        cluster = checked_cluster(map(object_from_json, request.objects_json))
        self._submit.change(context, Request(partial(Ledger.with_cluster, cluster=cluster)))
        return api.ReplaceObjectsResponse()
