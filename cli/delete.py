"""`corelet delete`."""

from pathlib import Path

import click

from ..kube.errors import InputError
from .connection import connect
from .options import namespace_option, output_option, socket_option
from .output import printable, show, show_json

_KINDS = {"pod": "Pod", "pods": "Pod", "po": "Pod"}


@click.command()
@click.argument("names", metavar="[KIND/]NAME...", nargs=-1, required=True)
@namespace_option
@socket_option
@output_option
def delete(names: tuple[str, ...], namespace: str, socket: Path, output: str) -> None:
    """Release pods, killing their processes.

    A pod's UID serves as its name too. Deleting what is not there is no error.

    \b
    Examples:
      corelet delete tdeploy-0 tdeploy-1
      corelet delete pod/db-0 -n prod
    """
    targets = [_parse(name) for name in names]
    results = []
    with connect(socket) as client:
        pods = client.list_pods()
        uids = {pod.uid: pod.uid for pod in pods}
        uids.update({pod.name: pod.uid for pod in pods if pod.namespace == namespace})
        for kind, name in targets:
            removed = name in uids and client.remove_pod(uids[name]).removed
            outcome = "released" if removed else "absent"
            results.append({"kind": kind, "namespace": namespace, "name": name, "outcome": outcome})
            if output == "text":
                said = "released" if removed else f"not found in namespace {namespace}"
                show([printable(f"{kind.lower()}/{name} {said}")])
    if output == "json":
        show_json({"results": results})


def _parse(text: str) -> tuple[str, str]:
    kind, slash, name = text.rpartition("/")
    if slash and kind.lower() not in _KINDS:
        known = ", ".join(sorted({kind.lower() for kind in _KINDS.values()}))
        raise InputError(f"{text}: unknown kind {kind!r}; expected {known}. Use -n for a namespace")
    if not name:
        raise InputError(f"{text!r}: the name is empty")
    return _KINDS[kind.lower()] if slash else "Pod", name
