"""The gRPC service `corelet.v1.ResourceManager`: its groups of calls, and the node-wide views."""

import threading
from collections.abc import Callable, Iterator
from functools import partial

import grpc

from ..admission.ledger import Ledger
from ..cgroups.enforcer import Enforcer
from ..proto.v1 import resource_manager_pb2 as api
from ..proto.v1.resource_manager_pb2_grpc import ResourceManagerServicer
from . import replies
from .calls import rpc, wait_for
from .engine import Engine
from .explain_calls import ExplainCalls
from .journal import Journal
from .metrics import Metrics
from .object_calls import ObjectCalls
from .object_views import object_status
from .pod_calls import PodCalls
from .reconfiguring import Reload
from .reload_reply import reload_reply
from .runtime_calls import RuntimeCalls
from .streams import StreamLimit
from .wait_calls import WaitCalls
from .writer import Writer


class ResourceManager(
    PodCalls, ExplainCalls, WaitCalls, ObjectCalls, RuntimeCalls, ResourceManagerServicer
):
    def __init__(
        self,
        engine: Engine,
        writer: Writer,
        enforcer: Enforcer,
        journal: Journal,
        metrics: Metrics,
        *,
        describe: Callable[[], api.GetStatusResponse],
        reload: Callable[..., Reload],
    ) -> None:
        """`describe` gives the parts of the status that the ledger does not have."""
        super().__init__(engine, writer, enforcer, journal, metrics)
        self._describe = describe
        self._reload = reload
        self._streams = StreamLimit()
        self._changed = threading.Condition()
        self._closing = False
        engine.listeners.append(lambda *_: self._wake_streams())

    def close_streams(self) -> None:
        self._closing = True
        self._engine.waiting.close()
        self._wake_streams()

    @rpc
    def GetStatus(
        self, request: api.GetStatusRequest, context: grpc.ServicerContext
    ) -> api.GetStatusResponse:
        ledger = self._engine.ledger
        status = replies.status(ledger, self._path)
        status.MergeFrom(object_status(ledger, self._engine.waiting.queue))
        status.MergeFrom(self._describe())
        return status

    @rpc
    def Reload(
        self, request: api.ReloadRequest, context: grpc.ServicerContext
    ) -> api.ReloadResponse:
        reload = partial(self._reload, dry_run=request.dry_run)
        return reload_reply(wait_for(context, self._writer.call(reload)))

    def WatchPods(
        self, request: api.WatchPodsRequest, context: grpc.ServicerContext
    ) -> Iterator[api.WatchPodsResponse]:
        """Keeps no queue, only the last ledger sent, so a reader that stalls costs nothing."""
        self._streams.enter(context)
        context.add_callback(self._wake_streams)
        sent = self._engine.ledger
        yield self._difference(Ledger(sent.settings), sent)
        while (ledger := self._next_ledger(sent, context)) is not None:
            message = self._difference(sent, ledger)
            if message.pods or message.removed_pod_uids or ledger.pool != sent.pool:
                yield message
            sent = ledger
        context.abort(grpc.StatusCode.UNAVAILABLE, "the daemon is stopping")

    def _next_ledger(self, last: Ledger, context: grpc.ServicerContext) -> Ledger | None:
        with self._changed:
            while context.is_active() and not self._closing:
                if self._engine.ledger is not last:
                    return self._engine.ledger
                self._changed.wait()
        return None

    def _wake_streams(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _difference(self, before: Ledger, after: Ledger) -> api.WatchPodsResponse:
        message = api.WatchPodsResponse(
            removed_pod_uids=after.departed_since(before), default_cpu_set=str(after.pool)
        )
        for old, new in after.changes_since(before):
            if new is not None and new.live:
                pod = replies.pod_message(new, self._path)
                if old is None or pod != replies.pod_message(old, self._path):
                    message.pods.append(pod)
        return message
