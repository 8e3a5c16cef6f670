"""`corelet status`."""

from pathlib import Path

import click

from ..proto.v1 import resource_manager_pb2 as api
from .connection import connect
from .node_view import draw_node
from .object_view import draw_objects, objects_json
from .options import output_or_picture_option, socket_option
from .output import show, show_json


@click.command()
@socket_option
@output_or_picture_option
def status(socket: Path, output: str) -> None:
    """Show the pods and who holds each CPU.

    \b
    Examples:
      corelet status
      corelet status -o json | jq .defaultCpuSet
      corelet status -o svg > node.svg
    """
    with connect(socket) as client:
        node = client.status()
    if output == "json":
        show_json(_as_json(node) | objects_json(node))
    elif output == "svg":
        from .svg import draw_svg  # Text must not wait for this import.

        show([draw_svg(node)])
    else:
        show([*draw_node(node), *draw_objects(node)])


def _as_json(node: api.GetStatusResponse) -> dict[str, object]:
    return {
        "policy": node.policy,
        "reserved": node.reserved,
        "defaultCpuSet": node.default_cpu_set,
        "sharedPoolEmpty": node.shared_pool_empty,
        "mode": node.mode,
        "cgroupDriver": node.cgroup_driver,
        "problems": list(node.problems),
        "noise": list(node.noise),
        "conflicts": [conflict_json(conflict) for conflict in node.conflicts],
        "pods": [
            {
                "namespace": pod.namespace,
                "name": pod.name,
                "uid": pod.uid,
                "qosClass": pod.qos_class,
                "cpus": dict(sorted(pod.cpus.items())),
                "cgroup": pod.cgroup,
                "phase": pod.phase,
                "inferred": pod.inferred,
            }
            for pod in node.pods
        ],
    }


def conflict_json(conflict: api.Conflict) -> dict[str, str]:
    return {
        "kind": conflict.kind,
        "namespace": conflict.namespace,
        "name": conflict.name,
        "uid": conflict.pod_uid,
        "cpus": conflict.cpus,
        "message": conflict.message,
    }
