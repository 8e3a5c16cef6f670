"""The setting `corelet.isolation`."""

from ..admission.wishes import NIC, IsolationRules, Measure
from ..kube.fields import Field
from ..kube.names import check_label
from .config_values import check_keys

# The other two would refuse, or change the memory of, pods that know nothing of them.
_FOR_EVERY_POD = (Measure.PROCESSES, Measure.INTERRUPTS)


def isolation_rules(field: Field) -> IsolationRules:
    check_keys(field, ("allow", "always", "namespaces"), "setting")
    listed = field["namespaces"]
    namespaces = frozenset(each.parse(check_label) for each in listed.elements())
    always = (each.choice(*_FOR_EVERY_POD) for each in field["always"].elements())
    return IsolationRules(
        allow=frozenset(each.choice(*Measure, NIC) for each in field["allow"].elements()),
        always=frozenset(map(Measure, always)),
        namespaces=namespaces if listed.given else None,
    )
