"""The call that admits a pod as soon as it can be."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Final

import grpc

from ..admission.entry import Entry
from ..admission.ledger import Ledger
from ..admission.refusal import Refusal
from ..kube.errors import InputError
from ..proto.v1 import resource_manager_pb2 as api
from . import replies
from .calls import Calls, Stopping, rpc, wait_for
from .pod_calls import read_admission
from .waiting import Call

MAX_WAIT_SECONDS: Final = 24 * 3600


class WaitCalls(Calls):
    @rpc
    def AwaitPod(
        self, request: api.AwaitPodRequest, context: grpc.ServicerContext
    ) -> Iterator[api.AwaitPodResponse]:
        seconds = request.timeout_seconds
        if not 0 < seconds <= MAX_WAIT_SECONDS:
            raise InputError(f"timeout_seconds must be above 0 and at most {MAX_WAIT_SECONDS}")
        until = time.monotonic() + seconds
        pod, change = read_admission(request.admission)
        call = Call(pod, change, lambda: context.is_active() and time.monotonic() < until)
        room = self._engine.waiting
        room.supersede(pod.uid, pod)
        entering = self._writer.call(partial(room.enter, call))

        def end() -> None:
            # gRPC drops a stream unread if its caller goes, so this cannot be left to `_replies`.
            call.over.set()
            self._writer.call(partial(room.leave, call))

        if not context.add_callback(end):
            end()
        wait_for(context, entering)
        return self._replies(call, until, context)

    def _replies(
        self, call: Call, until: float, context: grpc.ServicerContext
    ) -> Iterator[api.AwaitPodResponse]:
        refusal = call.outcome
        if not call.over.is_set() and isinstance(refusal, Refusal):
            admission = replies.admission(call.pod, self._engine.ledger, refusal)
            self._journal.refusals.record(call.pod, refusal)
            yield api.AwaitPodResponse(admission=admission, waiting=True)
            call.over.wait(until - time.monotonic())
        yield self._verdict(call, context)

    @rpc
    def _verdict(self, call: Call, context: grpc.ServicerContext) -> api.AwaitPodResponse:
        # An attempt may be under way, and its outcome is the one to give.
        wait_for(context, self._writer.call(partial(self._engine.waiting.leave, call)))
        outcome = call.outcome
        if isinstance(outcome, Ledger):
            ledger, refusal = outcome, None
        elif not isinstance(outcome, Refusal):
            assert outcome is not None, "entering makes one attempt"
            raise outcome
        elif self._engine.waiting.closed:
            raise Stopping("the daemon is stopping")
        else:
            ledger, refusal = self._engine.ledger, outcome
        self._journal.asked(Entry(call.pod), ledger.settings, refusal)
        return api.AwaitPodResponse(admission=replies.admission(call.pod, ledger, refusal))
