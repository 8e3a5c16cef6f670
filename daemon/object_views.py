"""Quotas, classes, namespaces and waiting pods, as the status and the metrics show them."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..admission.ledger import Ledger
from ..admission.waiting import Queue
from ..kube.objects import Namespace, PriorityClass
from ..proto.v1 import resource_manager_pb2 as api
from .engine import Engine
from .metrics import gauge


def object_status(ledger: Ledger, queue: Queue) -> api.GetStatusResponse:
    status = api.GetStatusResponse()
    for accounts in ledger.accounts.values():
        for account in accounts:
            status.quotas.add(
                namespace=account.quota.namespace,
                name=account.quota.name,
                hard={name: str(amount) for name, amount in account.quota.hard.items()},
                used={name: str(amount) for name, amount in account.used.items()},
            )
    for _, each in sorted(ledger.cluster.objects.items()):
        if isinstance(each, PriorityClass):
            status.priority_classes.add(
                name=each.name, value=each.value, global_default=each.global_default
            )
        elif isinstance(each, Namespace):
            status.namespaces.add(name=each.name, labels=each.labels)
    for ticket in queue.in_order(ledger):
        pod, refusal = queue.waiters[ticket].pod, queue.waiters[ticket].refusal
        status.waiting.add(
            namespace=pod.namespace,
            name=pod.name,
            uid=pod.uid,
            priority=ledger.cluster.priority_of(pod),
            reason=refusal.reason,
            message=refusal.message,
        )
    return status


class ObjectGauges(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        family = GaugeMetricFamily(
            "corelet_resource_quota",
            "Each quota's limits and this node's use of them, in CPUs, bytes or counts.",
            labels=("namespace", "resourcequota", "resource", "type"),
        )
        for namespace, accounts in self._engine.ledger.accounts.items():
            for account in accounts:
                for kind, amounts in (("hard", account.quota.hard), ("used", account.used)):
                    for name, amount in amounts.items():
                        labels = (namespace, account.quota.name, name, kind)
                        family.add_metric(labels, amount.milli / 1000)
        yield family
        yield gauge(
            "waiting_pods", "Refused pods that wait.", len(self._engine.waiting.queue.waiters)
        )
