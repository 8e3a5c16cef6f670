"""Why a pod got no CPUs: the kubelet's reason and message, and then our own account."""


class PlacementError(Exception):
    """`reason` and `message` are the kubelet's, word for word."""

    reason = "UnexpectedAdmissionError"

    def __init__(self, message: str, explanation: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.explanation = explanation


class ShortageError(PlacementError):
    def __init__(self, requested: int, available: int, explanation: str) -> None:
        super().__init__(
            "Allocate failed due to not enough cpus available to satisfy request: "
            f"requested={requested}, available={available}, which is unexpected",
            explanation,
        )


class SmtAlignmentError(PlacementError):
    reason = "SMTAlignmentError"


class PartialCoreError(SmtAlignmentError):
    def __init__(self, requested: int, threads: int, explanation: str) -> None:
        super().__init__(
            f"SMT Alignment Error: requested {requested} cpus "
            f"not multiple cpus per core = {threads}",
            explanation,
        )


class CoreShortageError(SmtAlignmentError):
    def __init__(self, requested: int, available: int, threads: int, explanation: str) -> None:
        super().__init__(
            "SMT Alignment Error: not enough free physical CPUs: available physical CPUs = "
            f"{available}, requested CPUs = {requested}, CPUs per core = {threads}",
            explanation,
        )


class TopologyAffinityError(PlacementError):
    reason = "TopologyAffinityError"

    def __init__(self, explanation: str) -> None:
        super().__init__("Resources cannot be allocated with Topology locality", explanation)
