"""Answering bytes that are no message with INVALID_ARGUMENT, where gRPC would say INTERNAL."""

from collections.abc import Callable
from functools import cache
from typing import Any

import grpc
from google.protobuf.message import DecodeError


class MalformedRequests(grpc.ServerInterceptor):
    """For the calls of one service, none of which takes a stream."""

    def __init__(self, service: str) -> None:
        self._prefix = f"/{service}/"

    def intercept_service(self, continuation: Callable[..., Any], details: Any) -> Any:
        handler = continuation(details)
        return (
            _checking(handler) if handler and details.method.startswith(self._prefix) else handler
        )


@cache
def _checking(handler: Any) -> Any:
    """Return a handler that decodes within the call, where it can choose the status."""
    answer = handler.unary_unary or handler.unary_stream

    def call(data: bytes, context: grpc.ServicerContext) -> Any:
        try:
            request = handler.request_deserializer(data)
        except DecodeError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"malformed request: {error}")
        return answer(request, context)

    if handler.response_streaming:
        return grpc.unary_stream_rpc_method_handler(call, None, handler.response_serializer)
    return grpc.unary_unary_rpc_method_handler(call, None, handler.response_serializer)
