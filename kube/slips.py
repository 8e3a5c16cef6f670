"""Fields that were misspelt or put at the wrong level, and so would silently go unread."""

from typing import NamedTuple

from .fields import Field, near_miss


class Shape(NamedTuple):
    """One level of an object: the keys that corelet reads, and those that belong elsewhere."""

    read: tuple[str, ...]
    misplaced: tuple[str, ...] = ()


_HOMES = {
    "resources": "in a container",
    "requests": "under resources",
    "limits": "under resources",
    "cpu": "under resources.requests or resources.limits",
    "memory": "under resources.requests or resources.limits",
    "containers": "in the pod's spec",
    "initContainers": "in the pod's spec",
    "affinity": "in the pod's spec",
    "priorityClassName": "in the pod's spec",
    "podAffinity": "under affinity",
    "podAntiAffinity": "under affinity",
    "replicas": "in a workload's spec",
    "namespace": "under metadata",
}


class Slips:
    """Judges the slips in one object.

    What an API server has stored is valid by definition. A name in it that looks wrong may be
    newer than corelet, so there a slip is only a warning.
    """

    def __init__(self, *, stored: bool) -> None:
        self.stored = stored

    @classmethod
    def of(cls, top: Field) -> "Slips":
        return cls(stored=top["metadata"]["resourceVersion"].value not in (None, ""))

    def report(self, field: Field, cause: str) -> None:
        if not self.stored:
            raise field.error(cause)
        field.warn(cause)

    def check(self, field: Field, shape: Shape) -> None:
        """Look over a mapping's keys. Those that resemble nothing in `shape` pass."""
        for key in field.mapping():
            if key in shape.read:
                continue
            if key in shape.misplaced:
                self.misplaced(field[key])
            elif meant := near_miss(key, shape.read):
                self.report(field[key], f"unknown field; did you mean {meant}?")

    def only(self, field: Field, known: tuple[str, ...]) -> None:
        """Look over a mapping that has no other keys than these."""
        for key in field.mapping():
            if key not in known:
                meant = near_miss(key, known)
                advice = f"did you mean {meant}?" if meant else f"expected {', '.join(known)}"
                self.report(field[key], f"unknown field; {advice}")

    def misplaced(self, field: Field) -> None:
        self.report(field, f"this belongs {_HOMES[field.name]}; check the indentation")
