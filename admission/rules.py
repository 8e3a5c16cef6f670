"""What an API server and a scheduler would check of a pod, and the objects that they go by."""

from collections.abc import Iterable

from msgspec.structs import replace

from ..kube.affinity import AFFINITY_ANNOTATION
from ..kube.decode_affinity import annotation_terms
from ..kube.errors import InputError
from ..kube.limits import MAX_CLUSTER_OBJECTS
from ..kube.objects import ClusterObject, ObjectKey, ResourceQuota
from ..kube.pod import Pod
from .cluster import Cluster
from .domains import check_can_have_domain
from .entry import Entry
from .host_affinity import POD_AFFINITY, check_host_affinity
from .ledger import Ledger
from .refusal import Refusal


def apply_object(ledger: Ledger, found: ClusterObject) -> Ledger:
    """Put an object in force. No running pod is affected."""
    settings = ledger.settings
    if isinstance(found, ResourceQuota) and not (settings.standalone or settings.quota_backstop):
        raise Refusal(
            "KubeletMode", "Beside a kubelet, quotas are checked only with corelet.quotaBackstop."
        )
    return replace_objects(ledger, (*ledger.cluster.objects.values(), found))


def delete_object(ledger: Ledger, key: ObjectKey) -> Ledger:
    kept = (each for each in ledger.cluster.objects.values() if each.key != key)
    return replace_objects(ledger, kept)


def replace_objects(ledger: Ledger, objects: Iterable[ClusterObject]) -> Ledger:
    cluster = Cluster.of(objects)
    if len(cluster.objects) > MAX_CLUSTER_OBJECTS:
        raise InputError(
            f"{len(cluster.objects):,} quotas, priority classes and namespaces are above the limit "
            f"of {MAX_CLUSTER_OBJECTS:,}"
        )
    return ledger.with_cluster(cluster)


def needs_quota_check(ledger: Ledger, pod: Pod) -> bool:
    """The backstop passes a pod that has run here before, and a static one, as a cluster does."""
    is_static = "-" not in pod.uid  # Its UID is a bare hash.
    backstopped = ledger.settings.quota_backstop and not (is_static or pod.uid in ledger.entries)
    return ledger.settings.standalone or backstopped


def check_new_pod_terms(ledger: Ledger, entry: Entry) -> None:
    pod = entry.pod
    if AFFINITY_ANNOTATION in pod.annotations:
        try:
            annotation_terms(pod.annotations[AFFINITY_ANNOTATION], pod.labels)
        except InputError as error:
            raise Refusal(POD_AFFINITY, f"Annotation {AFFINITY_ANNOTATION}: {error}") from None
    if ledger.settings.standalone:
        check_host_affinity(ledger, pod)
    check_can_have_domain(entry)


def as_admitted(old: Pod, new: Pod) -> Pod:
    """Return an update with what was settled when the pod was new, or refuse to change that."""
    if new.priority_class not in ("", old.priority_class):
        fixed = "priority class"
    elif [term.as_written() for term in new.terms] != [term.as_written() for term in old.terms]:
        fixed = "affinity terms"
    else:
        return replace(new, priority_class=old.priority_class, terms=old.terms)
    raise Refusal(
        "Infeasible", f"The {fixed} of running pod {old.key} cannot change. Delete the pod first."
    )
