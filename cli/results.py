"""What `plan` and `apply` say of each pod."""

from collections.abc import Sequence
from typing import NamedTuple

import click

from ..kube.pod import Pod
from ..proto.v1 import resource_manager_pb2 as api
from .output import REFUSED, printable, show, show_json, table

_COLOURS = {"admitted": "green", "refused": "red", "released": None}


class Result(NamedTuple):
    pod: Pod
    reply: api.AdmitPodResponse

    @property
    def outcome(self) -> str:
        return (
            "admitted" if self.reply.admitted else "released" if self.reply.released else "refused"
        )

    @property
    def cpus(self) -> dict[str, str]:
        """In the order of the pod's containers, which a protobuf map does not keep."""
        granted = self.reply.cpus
        return {c.name: granted[c.name] for c in self.pod.containers if c.name in granted}


def show_results(results: Sequence[Result], output: str) -> None:
    if output == "json":
        show_json(results_json(results))
    elif results:
        show(table(("NAMESPACE", "NAME", "OUTCOME", "QOS", "CPUS"), map(_as_row, results)))
        show(
            printable(f"{result.pod.key}: {result.reply.reason}: {result.reply.message}")
            for result in results
            if result.outcome == "refused"
        )


def results_json(results: Sequence[Result]) -> dict[str, object]:
    return {"results": [_as_json(result) for result in results]}


def exit_status(results: Sequence[Result]) -> int:
    return REFUSED if any(result.outcome == "refused" for result in results) else 0


def _as_json(result: Result) -> dict[str, object]:
    pod, reply = result
    return {
        "namespace": pod.namespace,
        "name": pod.name,
        "uid": pod.uid,
        "outcome": result.outcome,
        "reason": reply.reason,
        "message": reply.message,
        "qosClass": reply.qos_class,
        "cpus": result.cpus,
        "defaultCpuSet": reply.default_cpu_set,
    }


def _as_row(result: Result) -> list[str]:
    pod, reply = result
    cpus = " ".join(f"{name}={cpus}" for name, cpus in result.cpus.items())
    outcome = click.style(result.outcome, fg=_COLOURS[result.outcome])
    return [
        pod.namespace,
        pod.name,
        outcome,
        pod.qos,
        cpus or ("shared" if reply.admitted else "-"),
    ]
