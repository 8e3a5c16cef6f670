"""What must hold, read from the model's processes and cgroups and never from the ledger.

The pool always has the reserved CPU and a grant never does, so a container is pinned just when it
cannot run there. One that shares its pod's block must be alone with its pod. One with exclusive
plus shared CPUs counts as shared in a storm, and its own CPUs are judged in each calm. These alone
are excused, as docs/reference/failures.md says:

1. A runtime writes a container's cgroup some time after the shim has answered, or without asking
   it. If CPUs were granted or taken back since the shim last heard from the daemon, or the plugin
   was away, the container may be on the wrong CPUs until the daemon's next pass. So may one that
   restarted while a hung daemon had yet to finish its resize.
2. While the daemon is away, a restart that needs exclusive CPUs may be put off. And a container may
   be refused that ran only while the daemon could not be told, or before the state file was lost.
3. A quota that was lifted may come back as an earlier one of the kubelet's, until the node has
   settled: corelet hears of a resize before it happens, and cannot know that it will.
4. A pod is not judged while it has a resize that the daemon was not told of, or has lost, and that
   the runtime does not list either: CRI-O has restarted since, or the plugin is deaf.
5. A container that restarts after a refused shrink keeps its CPUs, beyond the budget.
6. An older kubelet takes a pod's lifted quota for the least, and so writes a lower one before it
   lowers the containers'. Cgroup v1 refuses that if a shared container's is still above it.
7. A grant that is lost with the state file before the runtime has applied it leaves no trace, so
   the daemon learns of it only from the shim's next listing.
8. A sidecar that shares its pod's block can run on the slice of a plain init container.
"""

import errno
import math
from collections import defaultdict
from dataclasses import dataclass, field

import grpc

from corelet.cpumanager.cpuset import NO_CPUS, CpuSet
from simulation.beside_kubelet.pods import Spec, total

RESERVED = CpuSet.parse("0")
SECONDS_TO_REPORT = 100
"""How long the daemon may call itself healthy while a container is not as it should be."""


class Broken(AssertionError):
    def __init__(self, promise, how):
        super().__init__(f"{promise}: {how}")
        self.promise = promise


@dataclass
class Quotas:
    """What the kubelet has meant one cgroup to have. None is no limit."""

    told: object = None
    present: set = field(default_factory=set)
    """`told`, and whatever is on its way to the runtime."""
    earlier: set = field(default_factory=set)
    lifted: bool = False

    def mean(self, quota):
        self.present |= _forms(quota)
        self.earlier |= _forms(quota)

    def write(self, quota):
        self.told, self.present = quota, _forms(quota)

    def allows(self, quota):
        self.lifted |= quota is None
        return quota is None or quota in (self.earlier if self.lifted else self.present)

    def settle(self, quota):
        self.earlier, self.lifted = set(self.present), quota is None


@dataclass
class Notes:
    """What is known of one container."""

    pod: object
    spec: Spec
    due: int
    sizes: set
    """Each number of exclusive CPUs that the kubelet has asked for since the node last settled."""
    quotas: Quotas = field(default_factory=Quotas)
    cpus: CpuSet = NO_CPUS
    """Empty unless it is pinned."""
    beside_pool: CpuSet = NO_CPUS
    """With exclusive plus shared CPUs, its own as of the last calm."""
    pinned_at: float = 0
    shrunk_at: float = -math.inf
    """When it was last resized to fewer exclusive CPUs."""
    informed_at: float = -math.inf
    """How fresh the knowledge was with which the runtime last wrote its cgroup."""
    written_at: float = -math.inf
    was_resized: bool = False
    reported_shares: int = 0
    """What the daemon was last told, unless its state has been lost since."""
    wrong_since: float | None = None


class Promises:
    def __init__(self, node):
        self._node = node
        self._notes = {}
        self._asked = {}
        self._pod_quotas = defaultdict(Quotas)
        self._largest = defaultdict(int)
        self._sizes = defaultdict(set)
        self._has_run = set()
        self._refused = set()
        self._unlisted_loss_at = None

    # What the model reports.

    def allocated(self, pod):
        self._largest[pod] = max(self._largest[pod], total(pod.allocated) // 1000)
        for spec in pod.allocated:
            self._sizes[pod.uid, spec.name].add(pod.due(spec.request))

    def asked(self, pod, spec, quota, container=None):
        self._asked[pod.uid, spec.name] = pod, spec, quota, self._node.shim.informed_at
        if container:
            self._notes[container].sizes.add(pod.due(spec.request))
            self._notes[container].quotas.mean(quota)

    def created(self, container, *, heard):
        pod, spec, quota, _ = self._asked[container.sandbox.uid, container.name]
        self._notes[container] = notes = Notes(pod, spec, due := pod.due(spec.request), {due})
        notes.quotas.mean(quota)
        notes.quotas.write(quota)
        self.rewritten(container, heard=heard)

    def started(self, container):
        self._notes[container].written_at = self._node.loop.now
        kernel = self._node.cgroups.kernel
        kernel.cpus_changed = kernel.quotas_changed = True

    def rewritten(self, container, *, heard):
        notes, informed_at = self._notes[container], -math.inf
        if heard or self._node.setup.shim == "proxy":
            asked_at = self._asked[container.sandbox.uid, container.name][-1]
            informed_at = min(asked_at, self._node.shim.informed_at)
        if self._is_unchecked(notes):
            informed_at = min(informed_at, notes.informed_at)
        notes.informed_at, notes.written_at = informed_at, self._node.loop.now

    def resized(self, container):
        pod, spec, quota, _ = self._asked[container.sandbox.uid, container.name]
        notes, due = self._notes[container], pod.due(spec.request)
        if due < notes.due:
            notes.shrunk_at = self._node.loop.now
        notes.due, notes.spec, notes.was_resized = due, spec, True
        notes.quotas.write(quota)

    def pod_quota_meant(self, pod, quota):
        self._pod_quotas[pod].mean(quota)

    def pod_quota_written(self, pod, quota):
        self._pod_quotas[pod].write(quota)

    def pod_resized(self, pod, quota):
        """The kubelet skips a write that would change nothing."""
        self._pod_quotas[pod].mean(quota)
        self._pod_quotas[pod].told = quota

    def answered(self, method, request, reply):
        if isinstance(reply, Exception) or "Sandbox" in method or method == "GetStatus":
            return
        if method == "Synchronize":
            self._unlisted_loss_at = None
        if method == "UpdateContainer" and reply.admitted:
            self._note_late_resize(request.container)
        for report in request.containers if method == "Synchronize" else [request.container]:
            if (container := self._node.runtime.containers.get(report.id)) is None:
                continue
            if method == "StartContainer" and container.pid:
                self._has_run.add((container.sandbox.id, container.name))
            is_true = report.resources.cpu_shares == container.resources.cpu_shares
            if reply.admitted if method == "UpdateContainer" else is_true:
                self._notes[container].reported_shares = report.resources.cpu_shares

    def _note_late_resize(self, report):
        """A daemon that has hung can resize a container that has restarted without its knowing."""
        for each in self._node.runtime.running():
            is_namesake = (each.sandbox.uid, each.name) == (report.pod_uid, report.name)
            is_unheard_of = not self._notes[each].reported_shares
            if is_namesake and is_unheard_of and each.id != report.id:
                self._notes[each].sizes.add(-1)

    def state_lost(self):
        self._unlisted_loss_at = self._node.loop.now
        self._has_run.clear()
        for notes in self._notes.values():
            notes.reported_shares = 0

    def not_created(self, pod, spec, sandbox, error):
        if not error.details().startswith("corelet") or not sandbox.ready:
            return
        is_refusal = error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        # A sandbox that slipped past the daemon is refused at its first container, of any kind.
        is_first = is_refusal and not any(each == sandbox.id for each, _ in self._has_run)
        asking = [spec, *pod.allocated] if is_first else [spec]
        if pod.static or not (pod.has_block or any(pod.due(each.request) for each in asking)):
            raise Broken("never refused", f"{pod.uid} {spec} was held back: {error.details()}")
        if is_refusal and (sandbox.id, spec.name) in self._has_run:
            raise Broken("never refused", f"{pod.uid} {spec} has run: {error.details()}")

    def not_updated(self, container, spec, error):
        is_refusal = error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        if is_refusal and (container, spec) not in self._refused:
            self._refused.add((container, spec))
            self._node.count("resize refused by corelet")

    # After every step.

    def check(self):
        kernel = self._node.cgroups.kernel
        if kernel.cpus_changed:
            kernel.cpus_changed = False
            self._check_cpus()
        if kernel.quotas_changed:
            kernel.quotas_changed = False
            self._check_quotas()

    def _check_cpus(self):
        cgroups, running = self._node.cgroups, self._node.runtime.running()
        places = {container: cgroups.cpus(container.cgroup) for container in running}
        for container, cpus in places.items():
            notes = self._notes[container]
            is_shared = cpus & RESERVED or self._shares_block(notes) or self._is_mixed(notes)
            self._follow(container, notes, NO_CPUS if is_shared else cpus)
            if self._shares_block(notes) and not cpus & RESERVED:
                self._check_alone_with_pod(container, places)
        by_pod = defaultdict(int)
        for owner, cpus in places.items():
            notes = self._notes[owner]
            # While it shrinks, the CPUs that it is losing are no longer its own.
            _, last_asked, *_ = self._asked[notes.pod.uid, owner.name]
            if not (own := min(len(notes.cpus), notes.due, notes.pod.due(last_asked.request))):
                continue
            # The runtime has put back a cpuset that it once held, which is no grant.
            if notes.pinned_at == notes.written_at and self._is_unasked(notes):
                continue
            if self._is_lost(notes) or self._may_have_been_taken_back(notes):
                continue
            by_pod[notes.pod] |= 0 if self._is_hidden(owner) else cpus.mask
            starts_pinned = notes.pinned_at <= notes.written_at
            if self._node.setup.opts_in and notes.spec.role == "init" and starts_pinned:
                pool = cgroups.cpus(cgroups.tiers["Burstable"])
                if cpus & pool and not self._is_unasked(notes):
                    raise Broken("exclusive", f"{owner} runs on {cpus}, and the pool is {pool}")
            intruders = {
                other: theirs
                for other, theirs in places.items()
                if other is not owner and theirs & cpus and not self._excused(other, owner)
            }
            if len(cpus - CpuSet.union(intruders.values())) < own:
                raise Broken("exclusive", f"{owner} is pinned to {cpus}, but {intruders} run too")
        for pod, mask in by_pod.items():
            if mask.bit_count() > self._budget(pod):
                raise Broken("budget", f"{pod.uid} runs on {CpuSet(mask)}")

    def _check_alone_with_pod(self, container, places):
        notes = self._notes[container]
        for other, theirs in places.items():
            is_stale = self._is_unchecked(notes) or self._is_unchecked(self._notes[other])
            if other.sandbox.uid != notes.pod.uid and theirs & places[container] and not is_stale:
                raise Broken("exclusive", f"{other} runs on {theirs}, in the block of {container}")

    @staticmethod
    def _shares_block(notes):
        return notes.pod.has_block and not notes.due and notes.spec not in notes.pod.ephemeral

    @staticmethod
    def _is_mixed(notes):
        return notes.due and notes.spec.name == notes.pod.plus_shared

    def _own_cpus(self, container):
        notes, cgroups = self._notes[container], self._node.cgroups
        if not self._is_mixed(notes):
            return notes.cpus
        return cgroups.cpus(container.cgroup) - cgroups.cpus(cgroups.tiers["Burstable"])

    def _budget(self, pod):
        """Return the most that the kubelet has ever given the pod, and what it could not return."""
        kept = (
            max(self._sizes[pod.uid, spec.name]) - pod.due(spec.request)
            for spec in pod.allocated
            if self._node.setup.policy == "full-pcpus-only"
        )
        self._largest[pod] = max(self._largest[pod], total(self._as_told(pod)) // 1000)
        return self._largest[pod] + sum(kept)

    def _as_told(self, pod):
        """A kubelet that dies in mid-resize can lose track of what it has told the runtime."""
        notes = (self._notes[each] for each in self._node.runtime.running())
        told = {each.spec.name: each.spec for each in notes if each.pod is pod}
        return tuple(told.get(spec.name, spec) for spec in pod.allocated)

    def _follow(self, container, notes, cpus):
        if cpus == notes.cpus:
            return
        is_stale_write = self._is_unchecked(notes) and notes.informed_at <= notes.pinned_at
        by_runtime = is_stale_write and notes.written_at == self._node.loop.now
        if by_runtime or self._is_lost(notes) or self._is_hidden(container):
            notes.sizes.add(-1)  # corelet may have to move it back.
        if notes.cpus and notes.sizes == {len(notes.cpus)}:
            raise Broken("stays put", f"{container} went from {notes.cpus} to {cpus or 'the pool'}")
        if not cpus <= notes.cpus:
            notes.pinned_at = self._node.loop.now
        notes.cpus = cpus

    def _excused(self, one, other):
        first, second = self._notes[one], self._notes[other]
        if first.pod is second.pod and self._shares_block(first) and second.spec.role == "init":
            return True
        if first.pod is second.pod and second.pod.has_block and self._is_hidden(other):
            return True  # As far as anyone has said, it still shares the block.
        return any(
            self._is_unchecked(writer) and writer.informed_at <= owner.pinned_at
            for writer, owner in ((first, second), (second, first))
            if owner.cpus
            and (writer.informed_at == -math.inf or not 0 < len(writer.cpus) <= writer.due)
        )

    def _is_lost(self, notes):
        lost_at = self._unlisted_loss_at
        return lost_at is not None and notes.informed_at <= lost_at < notes.written_at

    def _may_have_been_taken_back(self, notes):
        """It has shrunk and grown again, and the shim has not heard from the daemon since."""
        is_stale = max(notes.pinned_at, notes.informed_at) <= notes.shrunk_at < notes.written_at
        return is_stale and self._is_unchecked(notes)

    def _is_unasked(self, notes):
        return self._is_unchecked(notes) and notes.informed_at == -math.inf

    def _is_unchecked(self, notes):
        daemon, period = self._node.daemon, self._node.setup.config.reconcile_period
        since = max(notes.written_at, daemon.awake_since)
        if notes.written_at == -math.inf:
            return False
        return not daemon.awake or self._node.loop.now <= since + period + 1

    def _is_hidden(self, container):
        node, shares = self._node, container.resources.cpu_shares
        is_deaf = node.setup.shim == "nri" and not node.runtime.nri.is_heard
        is_unlisted = container.listed.cpu_shares != shares or (is_deaf and node.shim.process.alive)
        notes = self._notes[container]
        return notes.was_resized and notes.reported_shares != shares and is_unlisted

    def _judged(self):
        running = self._node.runtime.running()
        hidden = {each.sandbox.uid for each in running if self._is_hidden(each)}
        return [each for each in running if each.sandbox.uid not in hidden], hidden

    def _check_quotas(self):
        node = self._node
        for container in node.runtime.running():
            notes, quota = self._notes[container], node.cgroups.quota(container.cgroup)
            ever_due = any(self._sizes[container.sandbox.uid, container.name])
            ever_due |= notes.pod.has_block  # Without a spec, the pod's amount passes for its own.
            if not notes.quotas.allows(quota) or not (quota or ever_due or not notes.quotas.told):
                raise Broken("quota", f"{container} has {quota}, and was told {notes.quotas.told}")
        for pod in node.kubelet.pods.values():
            if node.cgroups.exists(cgroup := node.kubelet.cgroup(pod)):
                quotas, quota = self._pod_quotas[pod], node.cgroups.quota(cgroup)
                if not quotas.allows(quota):
                    raise Broken("quota", f"{pod.uid} has {quota}, and was given {quotas.told}")

    # Every few seconds.

    def check_health(self):
        """While a container is not as it should be, the daemon says so."""
        node = self._node
        self._check_cpus()
        status = node.daemon.status() if node.daemon.awake else None
        judged, _ = self._judged()
        for container in node.runtime.running():
            notes = self._notes[container]
            is_claimed = status is not None and not status.problems and container in judged
            if not is_claimed or not (how := self._misplaced(container, status)):
                notes.wrong_since = None
            elif notes.wrong_since is None:
                notes.wrong_since = node.loop.now
            elif node.loop.now - notes.wrong_since > SECONDS_TO_REPORT:
                raise Broken("health", f"all is said to be well, but {how}")

    def _misplaced(self, container, status):
        notes = self._notes[container]
        listed = any(each.pod_uid == notes.pod.uid for each in status.conflicts)
        if len(own := self._own_cpus(container)) != notes.due and not listed:
            return f"{container} is due {notes.due} CPUs, and has {own or 'none'}"
        return None

    # Once the faults have ended.

    def unsettled(self):
        """Return one way in which the node is not yet as it should stay, or None."""
        status = self._node.daemon.status()
        return next(self._loose_ends(status), None)

    def settled(self):
        node = self._node
        judged, hidden = self._judged()
        node.events["pod left with a hidden resize"] += len(hidden)
        for container in judged:
            notes = self._notes[container]
            if node.kubelet.errors.get(notes.pod.uid) is None:
                notes.sizes, notes.beside_pool = {notes.due}, self._own_cpus(container)
                notes.quotas.settle(node.cgroups.quota(container.cgroup))
        for pod in node.kubelet.pods.values():
            self._pod_quotas[pod].settle(node.cgroups.quota(node.kubelet.cgroup(pod)))

    def _loose_ends(self, status):
        node, cgroups = self._node, self._node.cgroups
        for uid, error in node.kubelet.errors.items():
            is_refusal = getattr(error, "code", str)() is grpc.StatusCode.RESOURCE_EXHAUSTED
            pod = node.kubelet.pods[uid]
            if pod.deleted or not (is_refusal or self._shrinks_out_of_order(pod, error)):
                yield Broken("settles", f"the kubelet cannot sync {uid}: {error!r}")
        pools = {cgroups.cpus(tier) for tier in cgroups.tiers.values()}
        pool, held = next(iter(pools)), {}
        for pod in node.kubelet.pods.values():
            held[pod] = cgroups.cpus(node.kubelet.cgroup(pod)) - pool
        if len(pools) > 1 or pool | CpuSet.union(held.values()) != node.setup.online:
            yield Broken("no leak", f"the pool is {pool}, and no pod has all the rest")
        judged, hidden = self._judged()
        for container in judged:
            yield from self._of_container(container, status, pool)
        for pod, cpus in held.items():
            if pod.uid not in hidden:
                yield from self._of_pod(pod, cpus, status, pool)
        for uid in {each.uid for each in status.pods} - node.kubelet.pods.keys():
            yield Broken("no leak", f"{uid} has gone, and is still listed")
        for problem in status.problems:
            yield Broken("health", problem)

    def _shrinks_out_of_order(self, pod, error):
        node, is_invalid = self._node, getattr(error, "errno", 0) == errno.EINVAL
        pool = CpuSet.union(map(node.cgroups.cpus, node.cgroups.tiers.values()))
        own = (each for each in node.runtime.running() if each.sandbox.uid == pod.uid)
        # What it holds may be for an init container alone.
        holds = any(map(self._own_cpus, own)) or node.cgroups.cpus(node.kubelet.cgroup(pod)) - pool
        return is_invalid and holds and node.setup.version == 1 and not node.setup.is_recent

    def _of_container(self, container, status, pool):
        notes, cgroups = self._notes[container], self._node.cgroups
        if Spec(container.name).role == "init":
            yield Broken("settles", f"{container} is still running")
        if how := self._misplaced(container, status):
            yield Broken("pinned or listed", how)
        own, shared = self._own_cpus(container), RESERVED if notes.pod.is_partitioned else pool
        is_listed = any(each.pod_uid == notes.pod.uid for each in status.conflicts)
        if self._shares_block(notes):
            shared = cgroups.cpus(container.cgroup) if is_listed else self._rest(notes.pod, pool)
        elif self._is_mixed(notes) and own:
            yield from self._of_mixed(container, own, pool)
        if not notes.cpus and (cpus := cgroups.cpus(container.cgroup)) != shared | own:
            yield Broken("pool", f"{container} runs on {cpus} in place of {shared | own}")
        quota, wanted = cgroups.quota(container.cgroup), None if own else notes.quotas.told
        if quota != wanted:
            yield Broken("quota", f"{container} has {quota} in place of {wanted}")
        is_default = self._node.setup.policy == "default"
        free = pool - RESERVED - CpuSet.union(CpuSet.parse(each.lent) for each in status.pods)
        if is_default and 0 < notes.due - len(own) <= len(free):
            needs = sum(notes.pod.due(each.request) for each in notes.pod.allocated)
            if max(needs, notes.pod.has_block * total(notes.pod.allocated) // 1000) <= len(free):
                yield Broken("heals", f"{container} lacks CPUs, and {free} are free")

    def _rest(self, pod, pool):
        node = self._node
        slices = (self._own_cpus(c) for c in node.runtime.running() if c.sandbox.uid == pod.uid)
        return node.cgroups.cpus(node.kubelet.cgroup(pod)) - pool - CpuSet.union(slices)

    def _of_mixed(self, container, own, pool):
        node, notes = self._node, self._notes[container]
        node.events["exclusive plus shared CPUs judged"] += 1
        for other in node.runtime.running():
            if other is not container and node.cgroups.cpus(other.cgroup) & own:
                yield Broken("exclusive", f"{container} has {own}, but {other} runs there too")
        if notes.beside_pool not in (NO_CPUS, own) and notes.sizes == {len(notes.beside_pool)}:
            yield Broken("stays put", f"{container} went from {notes.beside_pool} to {own}")
        text = (node.cpu_files / notes.pod.uid / container.name / "cpus").read_text()
        if text != f"CORELET_CPUS={own}\nCORELET_SHARED_CPUS={pool}\n":
            yield Broken("pool", f"{container} has {own} and {pool}, and is told {text!r}")

    def _of_pod(self, pod, held, status, pool):
        node, quotas = self._node, self._pod_quotas[pod]
        sandboxes = [each for each in node.runtime.sandboxes_of(pod.uid) if each.ready]
        # Without a spec, or with one that the kubelet has not taken up, the bound is its total.
        is_exact = not pod.static and pod.wanted == pod.allocated == self._as_told(pod)
        is_exact &= pod.uid not in node.kubelet.errors
        is_exact &= not any(each.pod_uid == pod.uid for each in status.conflicts)
        exact = total(pod.allocated, lambda spec: pod.due(spec.request))
        if pod.has_block:
            exact = total(pod.allocated) // 1000
        elif node.setup.opts_in:  # What only init containers need is in the pool.
            lasting = sum(pod.due(each.request) for each in pod.allocated if each.role != "init")
            node.events["loan judged"] += bool(is_exact and sandboxes and lasting < exact)
            exact = lasting
        if pod.has_block and is_exact and sandboxes:
            node.events["block judged"] += 1
            if len(held) < exact:
                yield Broken("budget", f"{pod.uid} has a block of only {held}")
        if len(held) > (0 if not sandboxes else exact if is_exact else self._budget(pod)):
            yield Broken("budget", f"{pod.uid} holds {held}")
        for sandbox in sandboxes:
            if sandbox.pid and (cpus := node.cgroups.cpus(sandbox.cgroup)) != pool:
                yield Broken("pool", f"{sandbox.id} runs on {cpus}, and the pool is {pool}")
        quota = node.cgroups.quota(node.kubelet.cgroup(pod))
        lends = any(each.uid == pod.uid and each.lent for each in status.pods)
        wanted = None if (held or lends) and not pod.has_block else quotas.told
        if sandboxes and pod.uid not in node.kubelet.errors and quota != wanted:
            yield Broken("quota", f"{pod.uid} has {quota} in place of {wanted}")


def _forms(quota):
    return {quota, quota.rounded} if quota else set()
