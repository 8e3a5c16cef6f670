"""Keeping the ledger's settings true to the configuration and the machine, as either changes."""

import dataclasses
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import structlog

from ..admission.decide import decide
from ..admission.healing import reconfigure
from ..admission.ledger import Ledger
from ..admission.settings import Settings
from ..cgroups.drivers import default_driver
from ..cpumanager.topology import TopologyError
from ..host.hotplug import Hardware
from ..kube.errors import InputError
from .config import Config, load_config
from .engine import Engine, Request
from .options import Options
from .settings import derive_settings

_log = structlog.get_logger()

_POLICY_SETTINGS = {
    "cpuManagerPolicy": "name",
    "cpuManagerPolicyOptions": "options",
    "topologyManagerPolicy": "topology_policy",
    "topologyManagerPolicyOptions": "prefer_closest",
    "topologyManagerScope": "scope",
}


@dataclass(frozen=True)
class Reload:
    """What a reload has done, or would do."""

    before: Ledger
    after: Ledger
    changed_settings: list[str]
    warnings: tuple[str, ...]


class Reconfigurer:
    """Every method runs on the writer's thread. Only `reload` reads the configuration files."""

    def __init__(
        self, options: Options, config: Config, hardware: Hardware, engine: Engine
    ) -> None:
        self.config = config
        self._options = options
        self._hardware = hardware
        self._engine = engine
        self._followed = hardware.machine
        self._unreadable = ""

    def reload(self, *, dry_run: bool) -> Reload:
        """Put the files in force, or raise and leave the old configuration."""
        self.follow_hardware(thorough=not dry_run)
        config = self._load()
        before = self._engine.ledger
        settings = derive_settings(config, self._hardware.machine, before.settings)
        changed = _changed_settings(self.config, config)
        if dry_run:
            after = decide(before, partial(reconfigure, settings=settings))
        else:
            after = self._put_in_force(settings)
            self.config = config
        return Reload(before, after, changed, config.warnings + settings.warnings)

    def check_cpus(self) -> None:
        """Before a decision, make sure that the ledger has no CPU that the kernel has lost."""
        try:
            stale = self._hardware.cpus_changed() or self._hardware.machine is not self._followed
        except TopologyError:
            return  # The periodic pass reports it.
        if stale:
            self.follow_hardware()

    def follow_hardware(self, *, thorough: bool = False) -> None:
        try:
            self._hardware.refresh(thorough=thorough)
            self._unreadable = ""
        except TopologyError as error:
            if self._unreadable != str(error):
                _log.error("cannot read the machine: the last reading stays", cause=str(error))
            self._unreadable = str(error)
        machine, old = self._hardware.machine, self._engine.ledger.settings
        if machine != self._followed:
            settings = derive_settings(self.config, machine, old)
            self._put_in_force(settings)
            _log_hardware(old, settings)
        self._followed = machine

    def _put_in_force(self, settings: Settings) -> Ledger:
        request = Request(partial(reconfigure, settings=settings), is_fact=True)
        [outcome] = self._engine.commit([request])
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _load(self) -> Config:
        options, old = self._options, self.config
        for path in options.config:
            # A pipe that was read at start-up would now look like an empty file, or block.
            with suppress(OSError):  # The reader words these.
                if path.exists() and not (path.is_file() or path.is_dir()):
                    raise InputError(f"{path}: only a file or a folder can be read again")
        new = load_config(options.config)
        was, now = (_fixed_at_start(options, each) for each in (old, new))
        for name, value in was.items():
            if now[name] != value:
                raise InputError(f"{name} cannot change from {value} to {now[name]} by a reload")
        return new


def _fixed_at_start(options: Options, config: Config) -> dict[str, str]:
    return {
        "corelet.mode": config.mode,
        "cgroupDriver": options.cgroup_driver or config.cgroup_driver or default_driver(),
        "cgroupRoot": options.cgroup_root or config.cgroup_root or "/",
    }


def _changed_settings(old: Config, new: Config) -> list[str]:
    was, now = _by_name(old), _by_name(new)
    return sorted(name for name in was if was[name] != now[name])


def _by_name(config: Config) -> dict[str, object]:
    values = {name: getattr(config.policy, field) for name, field in _POLICY_SETTINGS.items()}
    for field in dataclasses.fields(config):
        if field.metadata:
            values[field.metadata["setting"][0]] = getattr(config, field.name)
    if config.reserved_cpus:  # Its size stands in for the amount, which nobody has edited.
        values["systemReserved"] = {k: v for k, v in config.system_reserved.items() if k != "cpu"}
    return values


def _log_hardware(old: Settings, new: Settings) -> None:
    was, now = old.topology.online, new.topology.online
    if was != now:
        _log.info("hotplug", online=str(now), lost=str(was - now), gained=str(now - was))
    for warning in new.warnings:
        if warning not in old.warnings:
            _log.warning("configuration", warning=warning)
