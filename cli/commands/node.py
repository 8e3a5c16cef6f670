"""`corelet node`."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click

from ...install import plans
from ...install.node import Node, UnfitError
from ...install.services import SHIMS
from ...install.switch import Planner, preview, switch
from ...install.system import LiveSystem
from ...install.undo_log import SwitchError
from ..options import PATH, root_option
from ..render.output import DAEMON_FAILED, FOUND, REFUSED, Failure, printable, show, warn

_Command = TypeVar("_Command", bound=Callable[..., None])


@click.group()
def node() -> None:
    """Switch a live node to corelet, and back, with no container restarted.

    Exit 1 if the node is not fit, with nothing changed, and 3 if a step failed.

    \b
    Examples:
      sudo corelet node enable --dry-run
    """


def _switch_options(command: _Command) -> _Command:
    options = [
        root_option,
        click.option("--dry-run", is_flag=True, help="Print the changes, and make none."),
        click.option("--check", is_flag=True, help="As --dry-run, but exit 1 if there are any."),
        click.option(
            "--timeout",
            type=click.IntRange(min=1),
            default=300,
            show_default=True,
            metavar="SECONDS",
            help="For each service to come up.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@node.command()
@click.option(
    "--shim",
    type=click.Choice(list(SHIMS)),
    help="How corelet hears of pods.  [default: the one that is installed, or nri]",
)
@click.option("--standalone", is_flag=True, help="Install the daemon alone, with no kubelet.")
@click.option("--no-services", is_flag=True, help="Only prepare the node: a pod runs corelet.")
@click.option(
    "--config",
    type=PATH,
    multiple=True,
    help="A file for the daemon to read before /etc/corelet/config.yaml. With --no-services, "
    "the pod's own configuration.",
)
@_switch_options
def enable(
    shim: str | None, standalone: bool, no_services: bool, config: tuple[Path, ...], **flags: Any
) -> None:
    """Turn NRI on, put the kubelet on policy none, and start corelet's services.

    A static kubelet's pods keep their CPUs. Only what has to change is changed, so it may be run
    again at any time.

    \b
    Examples:
      sudo corelet node enable
      sudo corelet node enable --shim cri-proxy
      sudo corelet node enable --no-services --config config.yaml
    """
    if standalone and (shim or no_services or config):
        raise click.UsageError("--standalone goes with none of --shim, --no-services and --config")
    if no_services and shim == "cri-proxy":
        raise click.UsageError("a pod cannot run the CRI proxy")
    program = "" if no_services else _program(flags)
    if standalone:
        _run("enable", partial(plans.enable_standalone, program=program), **flags)
        return
    wanted = plans.Wanted(program=program, shim=shim, config=[each.absolute() for each in config])
    _run("enable", partial(plans.enable, wanted=wanted), **flags)


@node.command()
@_switch_options
def disable(**flags: Any) -> None:
    """Remove corelet's services, and give the kubelet its own settings again.

    A kubelet that returns to policy static keeps every pod on its CPUs. corelet's configuration
    and state stay.

    \b
    Examples:
      sudo corelet node disable
    """
    _run("disable", plans.disable, **flags)


@node.command()
@_switch_options
def upgrade(**flags: Any) -> None:
    """Restart corelet's services on this release, if they are installed.

    Neither the kubelet nor the runtime is touched.

    \b
    Examples:
      sudo corelet node upgrade
    """
    _run("upgrade", partial(plans.upgrade, program=_program(flags)), **flags)


def _program(flags: dict[str, Any]) -> str:
    """A dry run may be made from a checkout, before anything is installed."""
    program = Path(sys.executable).with_name("corelet")
    if not program.exists():
        program = Path(sys.argv[0]).absolute()
    if any(each.parts[1] in ("home", "root") for each in (program, Path(sys.executable).resolve())):
        problem = f"a service cannot see home folders, such as {program}: use deploy/install.sh"
        if not (flags["dry_run"] or flags["check"]):
            raise Failure(problem, REFUSED)
        warn(problem)
    return str(program)


def _run(
    command: str, planner: Planner, *, root: Path, dry_run: bool, check: bool, timeout: int
) -> None:
    target = Node(root, LiveSystem(root, timeout), lambda line: show([printable(line)]), timeout)
    try:
        plan = preview(target, planner) if dry_run or check else None
        notes = plan.notes if plan else switch(target, command, planner)
    except (UnfitError, SwitchError) as error:
        first, *rest = str(error).splitlines()
        raise _Explained(
            first, rest, REFUSED if isinstance(error, UnfitError) else DAEMON_FAILED
        ) from None
    except KeyboardInterrupt:
        warn(f"interrupted: run `corelet node {command}` again to finish")
        raise
    for note in notes:
        first, *rest = note.splitlines()
        warn(first)
        show(map(printable, rest), err=True)
    if check and plan and plan.steps:
        raise Failure(f"the node needs these changes: run `corelet node {command}`", FOUND)


class _Explained(Failure):
    """A failure with settings or a log to show below it."""

    def __init__(self, message: str, lines: list[str], status: int) -> None:
        super().__init__(message, status)
        self._lines = lines

    def show(self, file: Any = None) -> None:
        super().show(file)
        show(map(printable, self._lines), err=True)
