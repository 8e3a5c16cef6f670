"""`corelet state`: working on state files, with or without a daemon."""

from pathlib import Path

import click

from ..state import exporting
from ..state.codec import decode, format_version
from ..state.errors import DamagedState, NewerState
from ..state.folder import Folder, replace_durably
from ..state.store import FILE, reading
from .options import PATH, output_option, state_dir_option
from .output import BAD_INPUT, REFUSED, Failure, printable, show, show_json


@click.group()
def state() -> None:
    """Check or export a state file.

    \b
    Examples:
      corelet state verify /var/lib/kubelet/cpu_manager_state
    """


@state.command()
@click.argument("file", type=PATH)
@output_option
def verify(file: Path, output: str) -> None:
    """Exit 0 if FILE's format and checksums hold, else 1 with the cause.

    \b
    Examples:
      corelet state verify /var/lib/corelet/cpu_manager_state
    """
    try:
        with reading(file) as data:
            pods, version = len(decode(data).entries), format_version(data)
    except (DamagedState, NewerState) as error:
        if output == "json":
            show_json({"valid": False, "cause": str(error)})
        raise Failure(str(error), REFUSED) from None
    if output == "json":
        show_json({"valid": True, "cause": ""})
    else:
        origin = "a kubelet's format" if version is None else f"corelet's format {version}"
        show([printable(f"{file}: ok ({origin}; pods: {pods})")])


@state.command()
@click.argument("file", type=PATH, default="-")
@state_dir_option
def export(file: Path, state_dir: Path) -> None:
    """Write a state file that a kubelet on policy static accepts.

    It goes to FILE, or to standard output. Exit 1 if the kubelet would not start on it, or would
    stop a running pod.

    \b
    Examples:
      corelet state export /var/lib/kubelet/cpu_manager_state
    """
    try:
        with reading(state_dir / FILE) as data:
            exported = exporting.export(data)
    except (DamagedState, NewerState, exporting.ExportError) as error:
        raise Failure(f"cannot export: {error}", REFUSED) from None
    if str(file) == "-":
        click.echo(exported)
        return
    try:
        if file.exists() and not file.is_file():
            file.write_bytes(exported)  # A device or a pipe must not be replaced.
        else:
            replace_durably(Folder(file.parent), file.name, exported)
    except OSError as error:
        raise Failure(f"{file}: {error.strerror}", BAD_INPUT) from None
