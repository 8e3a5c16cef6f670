"""An enforcer that also tunes the host, so that isolation is part of the change that needs it.

An admission is acknowledged only once its pod is isolated, and is undone if it cannot be.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from typing import Any, Final

import structlog

from ...admission.isolation import UNAVAILABLE
from ...admission.refusal import Refusal
from ...admission.wishes import Measure
from ...cgroups.enforcer import Enforcer, Repairs
from ...cgroups.errors import CgroupError
from ...cgroups.wanted import Wanted
from ...cpumanager.cpuset import CpuSet
from .dials import Need
from .host import Host
from .noise import Noise, listed
from .tuner import Failure, Tuner

Needs = Mapping[Measure, Need]

_OF_A_POD: Final = (Measure.LOAD_BALANCING, Measure.MEMORY)
_NO_NEED: Final = Need()
_log = structlog.get_logger()


class IsolationError(Refusal, CgroupError):
    """To the engine it is a write that failed, and to whoever asked it is a refusal."""

    errno = None

    def __init__(self, message: str) -> None:
        Exception.__init__(self, message)
        self.reason, self.message = UNAVAILABLE, message


class IsolatingEnforcer:
    """See `Enforcer`. While no pod needs a measure and nothing is recorded, it only forwards."""

    def __init__(
        self, cgroups: Enforcer, tuner: Tuner, open_host: Callable[[], Host], noise: Noise
    ) -> None:
        self._noise = noise
        self._cgroups = cgroups
        self._tuner = tuner
        self._open_host = open_host
        self._met: Needs = {}
        """The needs of the last `Wanted` that stood."""
        self._tried: Needs = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cgroups, name)

    def enforce(self, wanted: Wanted) -> None:
        needs = self._needs(wanted)
        changed = {m for m in needs.keys() | self._tried if needs.get(m) != self._tried.get(m)}
        if not changed:
            self._cgroups.enforce(wanted)
            return
        # Until this is through, whatever comes next must look at these measures again.
        self._tried = {**needs, **dict.fromkeys(changed, _NO_NEED)}
        if Measure.LOAD_BALANCING in changed:
            self._make_way(needs)
            changed.add(Measure.PROCESSES)  # A partition may have been keeping them off.
        self._cgroups.enforce(wanted)
        for measure, failure in self._tune(needs, changed):
            before = self._met.get(measure, _NO_NEED).pods
            pods = needs.get(measure, _NO_NEED).pods
            asking = {pod for pod, cpus in pods.items() if before.get(pod) != cpus}
            # Any other failure is not this change's fault. The periodic pass reports it.
            if failure.pod in asking or (asking and not failure.pod):
                raise IsolationError(_worded(measure, failure))
        self._met = self._tried = needs

    def repair(self, wanted: Wanted, uids: Collection[str] | None = None) -> Repairs:
        needs = self._needs(wanted)
        concerned = uids is None or any(uid in wanted.isolation for uid in uids)
        if not concerned or (not needs and self._tuner.idle):
            return self._cgroups.repair(wanted, uids)
        self._make_way(needs)
        repairs = self._cgroups.repair(wanted, uids)
        failures = self._tune(needs, tuple(Measure) if uids is None else _OF_A_POD)
        errors = [CgroupError(_worded(*each)) for each in failures]
        if uids is None:
            errors += [CgroupError(each.message) for each in self._tuner.mend_records()]
            self._met = self._tried = needs
        return Repairs(repairs.fixed, [*repairs.errors, *errors])

    def attach(self, wanted: Wanted, uid: str, container_name: str, pid: int) -> str:
        path = self._cgroups.attach(wanted, uid, container_name, pid)
        if Measure.MEMORY in wanted.isolation.get(uid, ()):  # Its scope has only now been made.
            for measure, failure in self._tune(self._needs(wanted), [Measure.MEMORY]):
                if path.startswith(failure.pod):
                    raise IsolationError(_worded(measure, failure))
        return path

    def close(self) -> None:
        if "_host" in vars(self):
            self._host.close()
        self._cgroups.close()

    @cached_property
    def _host(self) -> Host:
        return self._open_host()

    def _needs(self, wanted: Wanted) -> Needs:
        pods: dict[Measure, dict[str, CpuSet]] = {}
        for uid, measures in wanted.isolation.items():
            grant = wanted.pods[uid]
            for measure in measures:
                pods.setdefault(Measure(measure), {})[self._cgroups.pod_path(grant.pod)] = (
                    grant.held
                )
        return {measure: Need(each, wanted.pool) for measure, each in pods.items()}

    def _make_way(self, needs: Needs) -> None:
        """Dissolve partitions that are to go or change: no other cgroup may have their CPUs."""
        staying = self._host.exclusive.settled(needs.get(Measure.LOAD_BALANCING, _NO_NEED))
        for panel in (self._host.partitions, self._host.exclusive):
            self._tuner.tune(panel, staying)

    def _tune(
        self, needs: Needs, measures: Collection[Measure]
    ) -> Iterator[tuple[Measure, Failure]]:
        """Tune one panel after another, for as long as the caller takes the failures."""
        for panel in self._host.panels:
            if panel.measure in measures:
                outcome = self._tuner.tune(panel, needs.get(panel.measure, _NO_NEED))
                if outcome.turned:
                    _log.info("tuned", setting=panel.kind, of=listed(d for d, _ in outcome.turned))
                self._noise.note(panel.kind, outcome.excused)
                yield from ((panel.measure, failure) for failure in outcome.failures)


def _worded(measure: Measure, failure: Failure) -> str:
    return f"Isolation of {measure} failed: {failure.message}."
