"""CPUs leaked to init containers: a recorded kubelet beside corelet, on the same pods.

Each cell is kubelet / corelet.

A refusal counts only if the pod's exclusive CPUs fit in what the scheduler has left. A pod that the
kubelet refused is never deleted in the recording, so corelet is asked too and does not keep it.
"""

import json
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

from corelet.admission.decide import admit, decide, remove
from corelet.admission.entry import Entry
from corelet.admission.ledger import Ledger
from corelet.admission.refusal import Refusal
from corelet.cpumanager.plan import budget
from corelet.daemon.config import load_config
from corelet.daemon.settings import derive_settings
from corelet.host.machine import read_machine
from corelet.kube.decode import pod_from_json
from corelet.kube.pod import pod_uid

RECORDINGS = Path(__file__).resolve().parents[1] / "tests" / "data" / "kubelet"


class Score:
    def __init__(self, allocatable: int) -> None:
        self._allocatable = allocatable
        self._charged: dict[str, int] = {}
        self.counts: Counter[str] = Counter()

    def offered(self, entry: Entry, held: int | None, reason: str) -> None:
        """`held` is None for a refusal."""
        due = budget(entry.demands)
        if held is not None:
            self._charged[entry.pod.name] = due
            if any(container.role == "init" for container in entry.pod.containers):
                self.counts.update(admitted=1, leaking=held > due)
        elif due <= self._allocatable - sum(self._charged.values()):
            self.counts.update([reason])

    def deleted(self, name: str) -> None:
        self._charged.pop(name, None)

    def cells(self) -> list[str]:
        leaking, admitted = self.counts["leaking"], self.counts["admitted"]
        return [
            f"{leaking} of {admitted}",
            str(self.counts["UnexpectedAdmissionError"]),
            str(self.counts["SMTAlignmentError"] + self.counts["TopologyAffinityError"]),
        ]


def compare(path: Path) -> tuple[Score, Score]:
    recording = json.loads(path.read_text())
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(recording["config"], file)
        file.flush()
        config = load_config([Path(file.name)])
    machine = read_machine(RECORDINGS / "topologies" / recording["topology"])
    ledger = Ledger(derive_settings(config, machine))
    kubelet, corelet = Score(len(ledger.free)), Score(len(ledger.free))
    for step in recording["steps"]:
        if name := step.get("delete"):
            ledger = remove(ledger, pod_uid("default", name))
            kubelet.deleted(name)
            corelet.deleted(name)
            continue
        entry, expect = Entry(pod_from_json(json.dumps(step["apply"]))), step["expect"]
        held = step.get("accounting", {}).get("heldCpus", budget(entry.demands))
        kubelet.offered(entry, held if expect["admitted"] else None, expect.get("reason", ""))
        try:
            ledger = decide(ledger, partial(admit, pod=entry.pod))
            corelet.offered(entry, len(ledger.entries[entry.pod.uid].held), "")
        except Refusal as refusal:
            corelet.offered(entry, None, refusal.reason)
        if not expect["admitted"]:
            ledger = remove(ledger, entry.pod.uid)
            corelet.deleted(entry.pod.name)
    return kubelet, corelet


def main() -> None:
    print("| Recording | Pods that leak | Refused as short | Refused as unaligned |")
    print("|---|---|---|---|")
    for path in sorted(RECORDINGS.glob("*/init-*.json"), key=lambda path: path.name):
        kubelet, corelet = compare(path)
        pairs = (" / ".join(pair) for pair in zip(kubelet.cells(), corelet.cells(), strict=True))
        print(f"| {path.stem} | {' | '.join(pairs)} |")


if __name__ == "__main__":
    main()
