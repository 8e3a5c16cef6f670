"""CPU quotas beside a kubelet, which owns them.

corelet changes one in two ways only: it lifts it, and it undoes a rounding. It first notes on the
cgroup what it writes over. So the kubelet's quota can always be read back: it is the present one,
unless that is corelet's, and then it is the one in the note.
"""

import errno
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction

import msgspec

from .converge import Pass
from .drivers.cgroupfs import Cgroupfs
from .drivers.files import CgroupError
from .drivers.mounts import VANISHED
from .drivers.names import parent_of
from .drivers.values import Values
from .drivers.wanted import MIN_QUOTA_US, NO_QUOTA, UNLIMITED_CPU, Quota
from .enforcer import Repair

_ATTRIBUTE = "user.corelet.quota"


@dataclass(frozen=True, slots=True)
class QuotaRule:
    """By default, a cgroup has the kubelet's quota as it is."""

    exact: tuple[Quota, ...] = ()
    """What the kubelet may have meant, before rounding. For a container, what it last said."""
    lifted: bool = False
    container: str = ""


class _Note(msgspec.Struct, frozen=True):
    """As JSON, this outlives the daemon and its release. Each quota is a time and a period."""

    kubelet: tuple[int, int]
    corelet: frozenset[tuple[int, int]]
    """What corelet wrote. There are two while it goes from one to another."""


@dataclass(slots=True)
class _Plan:
    rule: QuotaRule
    note: _Note | None
    present: Quota
    kubelets: Quota
    wanted: Quota

    def note_for(self, *written: Quota) -> _Note | None:
        own = frozenset(_pair(each) for each in written if each != self.kubelets)
        return _Note(_pair(self.kubelets), own) if own else None


class KubeletQuotas:
    """Each method takes the rules for one pod's cgroups, parents first."""

    def __init__(self, driver: Cgroupfs) -> None:
        self._driver = driver
        self._v1 = driver.mounts.version == 1
        self._in_memory: dict[str, _Note] = {}
        """Before Linux 5.7 a cgroup has no extended attributes."""

    def wanted(self, rules: Mapping[str, QuotaRule]) -> dict[str, Quota]:
        return {path: plan.wanted for path, plan in self._plans(rules).items()}

    def converge(self, run: Pass, rules: Mapping[str, QuotaRule]) -> None:
        with run.step():
            plans = self._plans(rules)
            down = {path: None for path, p in plans.items() if p.wanted.cpus < p.present.cpus}
            for path in (*(path for path in plans if path not in down), *reversed(down)):
                self._carry_out(run, path, plans[path])

    def _plans(self, rules: Mapping[str, QuotaRule]) -> dict[str, _Plan]:
        plans: dict[str, _Plan] = {}
        for path, rule in rules.items():
            if (present := self._read(path)) is None:
                continue
            note = self._read_note(path)
            kubelets, exact = _kubelets(present, note, rule), rule.exact
            above = plans.get(parent_of(path))
            if self._v1 and not exact and above and above.wanted.cpus < kubelets.cpus:
                exact = (above.wanted,)  # Rounded up, it would keep its parent from being exact.
            wanted = UNLIMITED_CPU if rule.lifted else _unrounded(kubelets, exact)
            plans[path] = _Plan(rule, note, present, kubelets, wanted)
        if self._v1:
            _nest(plans)
        return plans

    def _carry_out(self, run: Pass, path: str, plan: _Plan) -> None:
        wanted, rule = plan.wanted, plan.rule
        if wanted != plan.present or rule.lifted or wanted in rule.exact:
            # The driver can tell that systemd holds another value than the kernel does.
            found = self._driver.read(path, Values(quota=wanted)).quota
            if found is None or replace(found, fleeting=False) != plan.present:
                return  # A resize has begun since the plan was made. The next pass will see it.
            if found != wanted:
                self._write_note(path, plan, plan.note_for(plan.present, wanted))
                if not run.write(path, Values(quota=wanted)):
                    return
                # Kubelets and runtimes round up. Only a reload of systemd rounds down.
                routine = not found.cpus < wanted.cpus < math.inf
                repair = Repair(path, "cpu.quota", str(found), str(wanted), routine=routine)
                run.changed.append(replace(repair, container=rule.container))
        self._write_note(path, plan, plan.note_for(wanted))

    def _read(self, path: str) -> Quota | None:
        return self._driver.knobs.read(path, Values(quota=UNLIMITED_CPU)).quota

    def _read_note(self, path: str) -> _Note | None:
        if (data := self._driver.knobs.attribute(path, _ATTRIBUTE)) is None:
            return self._in_memory.get(path)
        try:
            return msgspec.json.decode(data, type=_Note) if data else None
        except msgspec.DecodeError:
            return None

    def _write_note(self, path: str, plan: _Plan, note: _Note | None) -> None:
        if note == plan.note:
            return
        data = msgspec.json.encode(note, order="deterministic") if note else b""
        try:
            self._driver.knobs.set_attribute(path, _ATTRIBUTE, data)
        except CgroupError as error:
            if error.errno == errno.EOPNOTSUPP:
                self._remember(path, note)
            elif error.errno not in VANISHED:
                raise
        plan.note = note

    def _remember(self, path: str, note: _Note | None) -> None:
        others = (each for each in self._in_memory if each != path and self._read(each))
        self._in_memory = {each: self._in_memory[each] for each in others}
        if note:
            self._in_memory[path] = note


def percent_up(quota: Quota) -> Fraction:
    """Return the CPUs that a quota comes to once it has been rounded for systemd."""
    return Fraction(math.ceil(100 * quota.cpus), 100)


def _kubelets(present: Quota, note: _Note | None, rule: QuotaRule) -> Quota:
    if rule.lifted and rule.container and present.us == MIN_QUOTA_US:
        present = UNLIMITED_CPU  # Under systemd, crun 1.11 to 1.21 overflow -1 to the least quota.
    is_own = note is not None and _pair(present) in note.corelet
    if present == UNLIMITED_CPU and rule.container and rule.exact and (is_own or rule.lifted):
        return rule.exact[0]  # A shim lifts a pinned container's before it reaches the cgroup.
    if note is None or not is_own:
        return present
    noted = Quota(*note.kubelet)
    # A container that may write to its own cgroup could otherwise note any quota that it likes.
    return noted if present == UNLIMITED_CPU or _is_rounding(noted, present) else present


def _unrounded(quota: Quota, exact: tuple[Quota, ...]) -> Quota:
    if quota in exact:
        return quota
    return next((each for each in exact if _is_rounding(quota, each)), quota)


def _is_rounding(quota: Quota, exact: Quota) -> bool:
    """Tell whether `quota` is `exact` taken up or down to a whole percent of a CPU."""
    period = exact.period_us
    if quota.period_us != period or NO_QUOTA in (quota.us, exact.us):
        return False
    percent = round(100 * quota.us / period)
    return quota.us == percent * period // 100 and 100 * abs(quota.us - exact.us) < period


def _nest(plans: dict[str, _Plan]) -> None:
    """Give up the changes that v1 would refuse: no quota may be above an ancestor's."""
    floors: dict[str, Fraction | float] = defaultdict(int)
    for path, plan in reversed(plans.items()):
        enough = (quota for quota in (plan.wanted, plan.kubelets) if quota.cpus >= floors[path])
        plan.wanted = next(enough, plan.present)
        least = floors[path] if plan.wanted == UNLIMITED_CPU else plan.wanted.cpus
        floors[parent_of(path)] = max(floors[parent_of(path)], least)
    ceilings: dict[str, Fraction | float] = {}
    for path, plan in plans.items():
        most = ceilings.get(parent_of(path), math.inf)
        if most < plan.wanted.cpus < math.inf:
            plan.wanted = plan.present
        ceilings[path] = min(most, plan.wanted.cpus)


def _pair(quota: Quota) -> tuple[int, int]:
    return quota.us, quota.period_us
