"""Limits on open streams. Each holds one of the server's places for calls, and most a thread."""

import threading
from typing import Any, Final

import grpc
from grpc_reflection.v1alpha import reflection
from grpc_reflection.v1alpha.reflection_pb2_grpc import add_ServerReflectionServicer_to_server

MAX_STREAMS: Final = 16
"""Of each method, so that one kind of client cannot shut out another."""


class StreamLimit:
    def __init__(self) -> None:
        self._places = threading.Semaphore(MAX_STREAMS)

    def enter(self, context: grpc.ServicerContext) -> None:
        """Take a place until the call ends, or abort the call."""
        if not self._places.acquire(blocking=False):
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"{MAX_STREAMS} streams are open")
        if not context.add_callback(self._places.release):
            self._places.release()


class Reflection(reflection.ReflectionServicer):
    def __init__(self, *services: str) -> None:
        super().__init__((*services, reflection.SERVICE_NAME))
        self._streams = StreamLimit()

    def add_to(self, server: grpc.Server) -> None:
        add_ServerReflectionServicer_to_server(self, server)  # type: ignore[no-untyped-call]

    def ServerReflectionInfo(self, request_iterator: Any, context: Any) -> Any:
        self._streams.enter(context)
        return super().ServerReflectionInfo(request_iterator, context)
