"""`corelet audit`."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Final

import click

from ...cgroups.errors import CgroupError
from ...state.findings import Finding, Kind
from ..options import PATH, config_option, output_option
from ..output import BAD_INPUT, FOUND, Failure, show, show_json, wrapped
from . import evidence
from .verdict import Verdict, judge

_HEADINGS: Final = {
    Kind.WILL_NOT_START: "The kubelet will not start again on this state file",
    Kind.POD_AT_RISK: "Running pods that the kubelet will stop at its next start",
    Kind.LEAKED_TO_INIT: "CPUs leaked to init containers",
    Kind.STALE_ENTRY: "Entries of pods or containers that are gone",
    Kind.OVERSIZED: "Containers with more CPUs than they ask for",
    Kind.GIVEN_TWICE: "CPUs given twice",
    Kind.ROUNDED_QUOTA: "Rounded CPU quotas",
    Kind.THROTTLED: "Pinned, yet throttled",
    Kind.WRONG_CPUS: "Containers on CPUs that are not theirs",
}


@click.command()
@click.option("--state", type=PATH, help="A copy of the kubelet's cpu_manager_state.")
@click.option(
    "--pods", type=PATH, help="What `kubectl get pods -A -o json` prints, or - for stdin."
)
@config_option
@click.option("--topology", type=PATH, help="The node's `lscpu -p`, or a folder holding its sys/.")
@click.option(
    "--kubeconfig", type=PATH, help="On the node: for listing its pods.  [default: the kubelet's]"
)
@output_option
def audit(
    state: Path | None,
    pods: Path | None,
    config: tuple[Path, ...],
    topology: Path | None,
    kubeconfig: Path | None,
    output: str,
) -> None:
    """Find what a stock kubelet has leaked. Writes nothing.

    Given files, it reads nothing of this machine. Without any, it examines the kubelet here, and
    the cgroups of its pods. Exit 1 if it finds anything.

    \b
    Examples:
      sudo corelet audit
      kubectl get pods -A -o json | corelet audit --state cpu_manager_state --pods -
    """
    if state is None and (pods or config or topology):
        raise click.UsageError("copied files need --state too; to audit this node, give none")
    if state is not None and kubeconfig is not None:
        raise click.UsageError("--kubeconfig is for auditing this node; with --state, give --pods")
    try:
        if state is None:
            verdict = judge(evidence.from_node(Path("/"), kubeconfig))
        else:
            verdict = judge(evidence.from_files(state, pods, config, topology))
    except CgroupError as error:
        raise Failure(str(error), BAD_INPUT) from None
    if output == "json":
        show_json(_as_json(verdict))
    else:
        show(_as_text(verdict))
    raise SystemExit(FOUND if verdict.findings else 0)


def _as_json(verdict: Verdict) -> dict[str, object]:
    return {
        "leakedCpus": str(verdict.leaked),
        "findings": [
            {
                "kind": finding.kind,
                "namespace": finding.pod.namespace if finding.pod else "",
                "name": finding.pod.name if finding.pod else "",
                "uid": finding.uid,
                "container": finding.container,
                "cpus": str(finding.cpus),
                "message": finding.message,
            }
            for finding in verdict.findings
        ],
        "unchecked": verdict.unchecked,
    }


def _as_text(verdict: Verdict) -> Iterator[str]:
    for kind, findings in itertools.groupby(verdict.findings, lambda finding: finding.kind):
        yield click.style(_HEADINGS[kind], fg="red", bold=True)
        yield from (wrapped("  ", _sentence(finding)) for finding in findings)
        yield ""
    if verdict.unchecked:
        yield click.style("Not checked", bold=True)
        yield from (wrapped("  ", each) for each in verdict.unchecked)
        yield ""
    if not verdict.findings:
        yield click.style("Nothing found.", fg="green", bold=True)
        return
    yield click.style("corelet would win back", fg="green", bold=True)
    yield from (wrapped("  ", gain) for gain in verdict.gains())


def _sentence(finding: Finding) -> str:
    subject = finding.pod.key if finding.pod else finding.uid
    if finding.container:
        subject += f", container {finding.container}"
    return f"{subject}: {finding.message}" if subject else finding.message
