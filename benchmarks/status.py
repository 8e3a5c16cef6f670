"""`corelet status` on a full node, from start to exit, against importing gRPC."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from .harness.figures import compared, interleaved, seconds, table
from .harness.nodes import PODS, full_node
from .harness.servers import CORELET

ROUNDS = 30


def rows(pods: int) -> Iterator[list[str]]:
    run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    with full_node(pods) as node:
        status = [*CORELET, "status", f"--socket={node.socket}"]
        commands = [sys.executable, "-P", "-c", "import grpc"], status, [*status, "-ojson"]
        cases = (partial(seconds, partial(run, command)) for command in commands)
        imports, text, as_json = interleaved(ROUNDS, *cases)
    yield [f"{pods:,}", "Text", *compared(text, imports)]
    yield [f"{pods:,}", "JSON", *compared(as_json, imports)]


def main() -> None:
    table(
        ["Pods", "Output", "`corelet status`", "`import grpc`", "Ratio"],
        [*rows(PODS), *rows(10 * PODS)],
    )
