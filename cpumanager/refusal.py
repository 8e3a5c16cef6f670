"""Why a pod got no CPUs: the kubelet's reason and message, and then our own account."""


class PlacementError(Exception):
    reason = "UnexpectedAdmissionError"

    def __init__(self, message: str, explanation: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.explanation = explanation
