"""A durable admission over gRPC, against the least that one could cost, and many at once."""

import itertools
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import grpc

from corelet.proto.client import Client

from .harness.bare import METHOD
from .harness.figures import compared, duration, interleaved, p99, per_round, ratio, seconds, table
from .harness.nodes import PODS, full_node, manifest
from .harness.servers import Daemon, bare, cpu_seconds, scrape, scratch

ROUNDS, SAMPLES = 7, 200
CLIENTS, BURST, BURSTS = 32, 256, 21


def admissions(node: Daemon) -> Iterator[float]:
    """After each, some pinned pod leaves, so that the node never returns to an earlier state."""
    pinned, chance = [pod.uid for pod in node.client.list_pods() if pod.cpus], random.Random(0)
    for number in itertools.count():
        pod, started = manifest(f"next-{number}", pinned=True), time.perf_counter()
        pinned.append(node.admit(pod))
        taken = time.perf_counter() - started
        node.client.remove_pod(pinned.pop(chance.randrange(len(pinned))))
        node.client.remove_pod("absent")  # The writer has tidied up by the time that it answers.
        yield taken


@contextmanager
def floor(data: bytes, *, frees_later: bool = False) -> Iterator[Callable[[], float]]:
    """Each has a server and a folder of its own, as each daemon has.

    A plain replace frees the old file's blocks. corelet leaves that until it has replied.
    """

    def work() -> None:
        empty_call(b"")
        draft = os.open(draft_name, os.O_WRONLY | os.O_CREAT)
        os.write(draft, data)
        os.fsync(draft)
        os.close(draft)
        os.rename(draft_name, name)  # noqa: PTH104 (pathlib would raise the floor)
        names = os.open(folder, os.O_RDONLY)
        os.fsync(names)
        os.close(names)

    def sample() -> float:
        with Path(name).open() if frees_later else nullcontext():
            taken = seconds(work)
        work()  # As an admission is followed by a removal, and by a call that does nothing.
        empty_call(b"")
        return taken

    with (
        scratch() as folder,
        bare(folder / "bare.sock", "answer", 0),
        grpc.insecure_channel(f"unix:{folder}/bare.sock") as channel,
    ):
        empty_call = channel.unary_unary(METHOD)
        name, draft_name = f"{folder}/file", f"{folder}/draft"
        work()
        yield sample


def latency(full: Daemon, tenfold: Daemon) -> None:
    files = [node.state_file.read_bytes() for node in (full, tenfold)]
    with (
        floor(files[0]) as small,
        floor(files[1]) as large,
        floor(files[0], frees_later=True) as least,
    ):
        samples = interleaved(
            ROUNDS * SAMPLES,
            partial(next, admissions(full)),
            small,
            partial(next, admissions(tenfold)),
            large,
            least,
        )
    medians = [per_round(each, SAMPLES, statistics.median) for each in samples]
    tails = [per_round(each, SAMPLES, p99) for each in samples]

    def rows() -> Iterator[list[str]]:
        for place, pods, data in (0, PODS, files[0]), (2, 10 * PODS, files[1]):
            for name, figures in ("median", medians), ("p99", tails):
                size = f"{len(data) / 1000:.0f} kB"
                yield [f"{pods:,}, {name}", size, *compared(*figures[place : place + 2])]

    table(["Pods present", "File", "Admission", "Floor", "Ratio"], rows())
    print(
        f"\nFrom {PODS} pods to {10 * PODS:,}, the median grows {ratio(medians[2], medians[0])} "
        f"times, and the floor's {ratio(medians[3], medians[1])} times. At {PODS}, it is "
        f"{ratio(medians[0], medians[4])} times a floor that frees the old file afterwards.\n"
    )


class Burst(NamedTuple):
    per_second: float
    cpu_seconds_each: float
    per_save: float


def saves(node: Daemon) -> float:
    return scrape(node.metrics_url)["corelet_state_write_duration_seconds_count"]


def throughput(node: Daemon) -> list[str]:
    pods = [manifest(f"new-{number}", pinned=False) for number in range(BURST)]

    def burst(count: int) -> Burst:
        def admit_share(place: int) -> list[str]:
            return list(map(node._replace(client=clients[place]).admit, pods[place::count]))

        shares: list[list[str]] = []
        saved, used = saves(node), cpu_seconds(node.process)
        taken = seconds(lambda: shares.extend(threads.map(admit_share, range(count))))
        used, saved = cpu_seconds(node.process) - used, saves(node) - saved
        list(threads.map(node.client.remove_pod, (uid for share in shares for uid in share)))
        return Burst(BURST / taken, used / BURST, BURST / saved)

    with ExitStack() as stack:
        clients = [stack.enter_context(Client(node.socket)) for _ in range(CLIENTS)]
        threads = stack.enter_context(ThreadPoolExecutor(CLIENTS))
        many, one = interleaved(BURSTS, partial(burst, CLIENTS), partial(burst, 1))
    rates, times, batches = zip(zip(*many, strict=True), zip(*one, strict=True), strict=True)
    return [
        *(f"{statistics.median(each):,.0f}" for each in rates),
        ratio(*rates),
        " / ".join(map(duration, times)),
        f"{statistics.median(batches[0]):.0f}",
    ]


def throughputs(node: Daemon) -> Iterator[list[str]]:
    yield ["On any CPU", *throughput(node)]
    # As a daemon that enforces keeps to the reserved CPU. Later threads inherit this.
    for thread in node.process.threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, [min(os.sched_getaffinity(0))])
    yield ["On one CPU", *throughput(node)]


def main() -> None:
    # Filled by one client, a daemon has as few threads as the floor's server.
    with full_node(clients=1) as full, full_node(10 * PODS, clients=1) as tenfold:
        latency(full, tenfold)
        header = ["The daemon", f"Admissions a second, {CLIENTS} clients", "One client", "Ratio"]
        header += [f"Its CPU time for one, {CLIENTS} clients / one", "Admissions a save"]
        larger = [f"On any CPU, with {10 * PODS:,} pods", *throughput(tenfold)]
        table(header, [*throughputs(full), larger])
