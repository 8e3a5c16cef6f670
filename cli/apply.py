"""`corelet apply`."""

from pathlib import Path

import click

from ..kube.encode import pod_to_json
from .connection import connect
from .manifests import read_objects
from .options import files_argument, output_option, socket_option
from .results import Result, exit_status, show_results


@click.command()
@files_argument
@socket_option
@output_option
def apply(files: tuple[Path, ...], socket: Path, output: str) -> None:
    """Admit pods, or resize those that are there.

    Each FILE, or - for standard input, holds Pods or workloads as YAML or JSON, taken in order.

    \b
    Examples:
      corelet apply pods.yaml
      kubectl get pods -o json | corelet apply - -o json
    """
    pods = read_objects(files)
    results: list[Result] = []
    with connect(socket) as client:
        try:
            for pod in pods:
                results.append(Result(pod, client.admit_pod(pod_to_json(pod))))
        finally:
            # If the daemon fails part of the way, the user still needs to know what was done.
            if results or not pods:
                show_results(results, output)
    raise SystemExit(exit_status(results))
