"""The work that nobody asks for: the drift check, owners that have exited, and reloading."""

from functools import partial
from typing import Final

import structlog

from ..admission.healing import reconfigure
from ..admission.ledger import Ledger
from ..host.machine import read_machine
from ..host.processes import start_time
from ..kube.errors import InputError
from .config import Config, load_config
from .engine import Engine, Request
from .options import Options
from .settings import derive_settings
from .writer import Writer

OWNER_POLL_SECONDS: Final = 0.25

_log = structlog.get_logger()


class Upkeep:
    """Every method runs on the writer's thread."""

    def __init__(self, options: Options, config: Config, engine: Engine, writer: Writer) -> None:
        self.config = config
        self._options = options
        self._engine = engine
        self._writer = writer
        self._watching_owners = False

    def start(self) -> None:
        self._engine.reconcile()
        self._writer.every(lambda: self.config.reconcile_period, self._engine.reconcile)
        self._engine.listeners.append(self._notice_owners)
        self._release_ownerless()

    def reload(self) -> None:
        """Put the configuration files in force, or leave the old ones and say why."""
        try:
            config = load_config(self._options.config)
            _check_reloadable(self.config, config)
            machine = read_machine(self._options.topology)
            settings = derive_settings(config, machine, self._engine.ledger.settings.reserved)
            request = Request(partial(reconfigure, settings=settings), is_fact=True)
            if isinstance(outcome := self._engine.commit([request])[0], Exception):
                raise outcome
        except Exception as error:
            _log.error("not reloaded: the old configuration stays", cause=str(error))
            return
        self.config = config
        for warning in config.warnings:
            _log.warning("configuration", warning=warning)
        _log.info("reloaded", policy=settings.policy.name, reserved=str(settings.reserved))

    def _notice_owners(self, before: Ledger, after: Ledger) -> None:
        if not self._watching_owners and any(e and e.owner for _, e in after.changes_since(before)):
            self._watch_owners()

    def _watch_owners(self) -> None:
        self._watching_owners = True
        self._writer.after(OWNER_POLL_SECONDS, self._release_ownerless)

    def _release_ownerless(self) -> None:
        owners = {e.pod.uid: e.owner for e in self._engine.ledger.live if e.owner}
        self._watching_owners = False
        if owners:
            self._watch_owners()
        gone = [uid for uid, owner in owners.items() if start_time(owner.pid) != owner.start_time]
        if gone:
            self._engine.commit(
                [Request(partial(Ledger.without, uid=u), is_fact=True) for u in gone]
            )


def _check_reloadable(old: Config, new: Config) -> None:
    for name, before, after in (
        ("corelet.mode", old.mode, new.mode),
        ("cgroupDriver", old.cgroup_driver, new.cgroup_driver),
        ("cgroupRoot", old.cgroup_root, new.cgroup_root),
    ):
        if before != after:
            raise InputError(f"{name} cannot change while the daemon runs")
