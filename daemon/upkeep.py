"""The work that no pod asks for: the drift check, hotplug, reloading, and owners that exit."""

import threading
from functools import partial
from typing import Final

import structlog

from ..admission.entry import Phase
from ..admission.ledger import Ledger
from ..host.hotplug import Hardware
from ..host.processes import start_time
from ..host.uevents import hotplug_bursts, open_uevents
from .config import Config
from .engine import Engine, Request
from .options import Options
from .reconfiguring import Reconfigurer, Reload
from .writer import Writer

OWNER_POLL_SECONDS: Final = 0.25

_log = structlog.get_logger()


class Upkeep:
    """Every method runs on the writer's thread, unless it says otherwise."""

    def __init__(
        self, options: Options, config: Config, hardware: Hardware, engine: Engine, writer: Writer
    ) -> None:
        self.last_reload_succeeded = True
        self._reconfigurer = Reconfigurer(options, config, hardware, engine)
        self._on_this_machine = options.topology is None
        self._engine = engine
        self._writer = writer
        self._next_pass = object()
        self._watching_owners = False

    @property
    def config(self) -> Config:
        """The configuration in force. Any thread may read it."""
        return self._reconfigurer.config

    def start(self) -> None:
        self._engine.reconcile()
        self._schedule_pass()
        self._writer.before_requests.append(self._reconfigurer.check_cpus)
        self._engine.listeners.append(self._notice_owners)
        self._release_ownerless()

    def listen_for_hotplug(self) -> None:
        """For any thread. Call it once the daemon is serving, so that it delays nobody."""
        if self._on_this_machine:
            threading.Thread(target=self._listen, name="uevents", daemon=True).start()

    def reload(self, *, dry_run: bool = False) -> Reload:
        """Put the configuration files in force, or leave the old ones and raise."""
        if dry_run:
            return self._reconfigurer.reload(dry_run=True)
        period = self.config.reconcile_period
        try:
            done = self._reconfigurer.reload(dry_run=False)
        except Exception as error:
            self.last_reload_succeeded = False
            _log.error("not reloaded: the old configuration stays", cause=str(error))
            raise
        self.last_reload_succeeded = True
        if self.config.reconcile_period != period:
            self._schedule_pass()
        for warning in done.warnings:
            _log.warning("configuration", warning=warning)
        settings = done.after.settings
        _log.info(
            "reloaded",
            changed=done.changed_settings,
            policy=settings.policy.name,
            reserved=str(settings.reserved),
        )
        return done

    def _schedule_pass(self) -> None:
        """Set the time of the next periodic pass, in place of any that was set before."""
        self._next_pass = ticket = object()

        def when_due() -> None:
            if self._next_pass is ticket:
                try:
                    self._pass()
                finally:
                    self._schedule_pass()

        self._writer.after(self.config.reconcile_period, when_due)

    def _pass(self, *, thorough: bool = False) -> None:
        try:
            self._reconfigurer.follow_hardware(thorough=thorough)
        finally:
            # Even if the machine looks the same: a v1 cpuset loses a CPU that goes and comes back.
            self._engine.reconcile()

    def _listen(self) -> None:
        """Runs on a thread of its own."""
        try:
            socket = open_uevents()
            self._writer.after(0, self._reconfigurer.check_cpus)  # For events before it was open.
            _log.info("listening for hotplug")
            for _ in hotplug_bursts(socket):
                self._writer.after(0, partial(self._pass, thorough=True))
        except Exception as error:  # pyroute2 raises KeyError too, if it cannot bind.
            _log.warning("no uevents: the periodic pass will notice hotplug", cause=str(error))

    def _notice_owners(self, before: Ledger, after: Ledger) -> None:
        if not self._watching_owners and any(e and e.owner for _, e in after.changes_since(before)):
            self._watch_owners()

    def _watch_owners(self) -> None:
        self._watching_owners = True
        self._writer.after(OWNER_POLL_SECONDS, self._release_ownerless)

    def _release_ownerless(self) -> None:
        live = self._engine.ledger.live  # A release that has begun is the periodic pass's to end.
        owners = {e.pod.uid: e.owner for e in live if e.owner and e.phase is Phase.ACTIVE}
        self._watching_owners = False
        if owners:
            self._watch_owners()
        gone = [uid for uid, owner in owners.items() if start_time(owner.pid) != owner.start_time]
        if gone:
            self._engine.commit(
                [Request(partial(Ledger.without, uid=u), is_fact=True) for u in gone]
            )
