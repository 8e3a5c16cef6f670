"""`corelet reset`."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import click

from ..cgroups.drivers import default_driver, open_enforcer
from ..cgroups.enforcer import Enforcer
from ..cgroups.errors import CgroupError
from ..cgroups.wanted import NodeLimits, Wanted
from ..cpumanager.cpuset import CpuSet
from ..daemon.config import Mode, load_config
from ..daemon.isolation.dials import Dial
from ..daemon.isolation.host import this_host
from ..daemon.isolation.noise import listed
from ..daemon.isolation.tuner import Outcome, Tuner
from ..host.cpu_lists import CpuLists
from ..host.processes import boot_id
from ..state.codec import Saved, Site
from ..state.errors import DamagedState
from ..state.folder import Folder
from ..state.originals import Originals
from ..state.store import FILE, PREVIOUS, Store
from .options import config_option, state_dir_option
from .output import BAD_INPUT, DAEMON_FAILED, REFUSED, Failure, printable, show, warn


@click.command()
@config_option
@state_dir_option
@click.option(
    "--cgroup-driver",
    type=click.Choice(["cgroupfs", "systemd"]),
    help="Beside a kubelet, as given to serve.",
)
@click.option("--cgroup-root", metavar="PATH", help="Beside a kubelet, as given to serve.")
@click.option("--remove-pods", is_flag=True, help="Standalone: also kill and forget every pod.")
def reset(
    config: tuple[Path, ...],
    state_dir: Path,
    cgroup_driver: str | None,
    cgroup_root: str | None,
    remove_pods: bool,
) -> None:
    """Put back every host setting that corelet changed. Stop the daemon first.

    A setting that someone else has changed since is kept, and pods keep running. Beside a kubelet,
    give the daemon's --config, so that the kubelet's cgroups get all CPUs again.

    \b
    Examples:
      sudo corelet reset
      sudo corelet reset --config /var/lib/kubelet/config.yaml --config /etc/corelet/config.yaml
    """
    loaded = load_config(config)
    beside_kubelet = loaded.mode is Mode.KUBELET
    if beside_kubelet and remove_pods:
        raise Failure("--remove-pods: this node's pods are its kubelet's. Use kubectl", BAD_INPUT)
    folder, report = Folder(state_dir), _Report()
    with ExitStack() as stack:
        _hold(folder, stack)
        saved = Store(folder, boot_id()).load().saved or Saved()
        site = saved.site if saved.boot_id == boot_id() else None
        if beside_kubelet:
            driver = cgroup_driver or loaded.cgroup_driver or default_driver()
            site = Site(driver, cgroup_root or loaded.cgroup_root or "/")
        elif saved.site is None and any(entry.sandbox_id for entry in saved.entries):
            warn("this looks like a kubelet's node: give --config, or its cgroups stay narrowed")
        _reset_host(Originals(folder, boot_id()), site, report)
        try:
            if site and beside_kubelet:
                _widen_pool(site, report)
            elif site:
                _remove_cgroups(site, report, with_pods=remove_pods)
            if remove_pods and saved.entries:
                for name in (PREVIOUS, FILE):
                    folder.unlink(name)
                report.tell(f"removed: the pods in {state_dir / FILE}")
        except (CgroupError, OSError) as error:
            report.failures.append(str(error))
    if report.failures:
        raise Failure(f"not everything was put back: {'; '.join(report.failures)}", DAEMON_FAILED)
    if not report.told:
        show(["Nothing to put back."])


class _Report:
    def __init__(self) -> None:
        self.told = False
        self.failures: list[str] = []

    def tell(self, line: str) -> None:
        self.told = True
        show([printable(line)])


def _hold(folder: Folder, stack: ExitStack) -> None:
    try:
        if folder.path.exists():
            stack.enter_context(folder.held())
    except BlockingIOError:
        raise Failure(f"a daemon is using {folder.path}: stop it first", REFUSED) from None
    except OSError as error:
        raise Failure(f"{folder.path}: {error.strerror}", BAD_INPUT) from None


def _reset_host(originals: Originals, site: Site | None, report: _Report) -> None:
    try:
        if not (records := originals.load()):
            return
        with closing(this_host(site)) as host:
            for kind, outcome in host.put_back(Tuner(originals, records)):
                for line in _lines(kind, outcome):
                    report.tell(line)
                for failure in outcome.failures:
                    report.failures.append(failure.message)
    except DamagedState as error:
        report.failures.append(f"{error}. A reboot clears every host setting")
    except CgroupError as error:
        report.failures.append(str(error))


def _lines(kind: str, outcome: Outcome) -> Iterator[str]:
    kept = [(dial, dial.value) for dial in outcome.kept]
    for verdict, turns in (("put back", outcome.turned), ("kept, as changed since", kept)):
        by_value: dict[CpuSet, list[Dial]] = defaultdict(list)
        for dial, value in turns:
            by_value[value - dial.blind].append(dial)
        for value, dials in by_value.items():
            yield f"{verdict}: {kind} {value or 'none'} for {listed(dials)}"


def _widen_pool(site: Site, report: _Report) -> None:
    with closing(_open(site, standalone=False)) as enforcer:
        repairs = enforcer.repair(_no_pods())
    for repair in repairs.fixed:
        report.tell(f"put back: {repair.setting} {repair.wanted} for {repair.cgroup}")
    for error in repairs.errors:
        report.failures.append(str(error))


def _remove_cgroups(site: Site, report: _Report, *, with_pods: bool) -> None:
    with closing(_open(site, standalone=True)) as enforcer:
        existed = enforcer.census(_no_pods()) is not None
        if not enforcer.dismantle(unless_occupied=not with_pods):
            report.tell(f"kept: the pods under {site}; --remove-pods kills them")
        elif existed:
            report.tell(f"removed: the cgroups under {site}")


def _no_pods() -> Wanted:
    online = CpuLists(Path("/")).online()
    return Wanted(NodeLimits(online, 1000 * len(online)), online, {})


def _open(site: Site, *, standalone: bool) -> Enforcer:
    return open_enforcer(site.driver, site.root, standalone=standalone, observe=lambda *_: None)
