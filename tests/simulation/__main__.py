"""Inject a crash, and each error, at every operation of seeded workloads."""

import argparse
import logging
import traceback
from collections import Counter
from multiprocessing import get_context

import structlog

from simulation.node import BACK_ENDS
from simulation.search import explore

_SEEDS = 10_000


def try_workload(workload):
    back_end, seed = workload
    # A step without cgroups has far fewer operations.
    try:
        return workload, explore(back_end, seed, 160 if back_end == "none" else 16), ""
    except Exception:
        return workload, Counter(), traceback.format_exc()


def main():
    parser = argparse.ArgumentParser(prog="simulation", description=__doc__)
    parser.add_argument("--faults", type=int, default=100_000, help="stop after at least this many")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--back-end", choices=BACK_ENDS, action="append")
    parser.add_argument("--jobs", type=int, help="the result does not depend on it")
    options = parser.parse_args()
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.CRITICAL))

    seeds = range(options.seed, options.seed + _SEEDS)
    workloads = ((each, seed) for seed in seeds for each in options.back_end or BACK_ENDS)
    counts, recoveries = Counter(), 0
    with get_context("fork").Pool(options.jobs) as pool:
        for (back_end, seed), survived, failure in pool.imap(try_workload, workloads):
            if failure:
                raise SystemExit(failure)
            recoveries += survived.pop("recoveries")
            counts += survived
            print(f"seed {seed}, {back_end}: {counts.total()} faults so far", flush=True)
            if counts.total() >= options.faults:
                break
    for name, count in sorted(counts.items()):
        print(f"{count:8}  {name}")
    print(f"{counts.total()} faults, {recoveries} states recovered from, no promise broken")


main()
