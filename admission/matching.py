"""Whether an affinity term matches a pod."""

from collections.abc import Sequence

from ..kube.affinity import Term
from ..kube.pod import Pod
from ..kube.selector import selects
from .cluster import Cluster


def covers(cluster: Cluster, term: Term, home: str, namespace: str) -> bool:
    """Tell whether a term of a pod in the namespace `home` reaches into `namespace`."""
    if not term.names_namespaces:
        return namespace == home
    if namespace in term.namespaces:
        return True
    selector = term.namespace_selector
    return selector is not None and selects(selector, cluster.labels_of(namespace))


def matches(cluster: Cluster, term: Term, home: str, pod: Pod) -> bool:
    return (
        term.selector is not None
        and selects(term.selector, pod.labels)
        and covers(cluster, term, home, pod.namespace)
    )


def matches_all(cluster: Cluster, terms: Sequence[Term], home: str, pod: Pod) -> bool:
    return bool(terms) and all(matches(cluster, term, home, pod) for term in terms)
