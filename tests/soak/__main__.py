"""Exits 1 if a claim fails for good, or something is left behind, exits or grows."""

import argparse
import sys
import time

from tests.rig.cluster.cluster import Cluster
from tests.rig.faults.bench import Bench
from tests.soak import usage
from tests.soak.cycles import SoakFailure
from tests.soak.run import Soak

_GATES = {"DRAConsumableCapacity": True, "DRAPartitionableDevices": True}


def main():
    parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
    parser.add_argument("--cycles", type=int, default=10_000, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=1, help="default: %(default)s")
    options = parser.parse_args()
    if options.cycles < 200:
        parser.error("--cycles must be 200 or more, to fill every round")
    try:
        cluster = Cluster("1.34", feature_gates=_GATES)
    except PermissionError as error:
        sys.exit(str(error))
    with cluster:
        cluster.install({"featureGates": {"DynamicMIG": True}})
        with Bench(cluster, carvable=True) as bench:
            soak, start = Soak(bench, options.seed), time.monotonic()
            try:
                for _ in soak.run(options.cycles):
                    print(_progress(soak, time.monotonic() - start), flush=True)
            except (SoakFailure, TimeoutError) as failure:
                unusual = [line for line in bench.log().splitlines() if '"info"' not in line]
                print(*unusual[-40:], cluster.kubectl("get", "pods", "-A").stdout, sep="\n")
                sys.exit(f"Failed: {failure}")
            finally:
                _summarise(soak)
    print("Passed: nothing is left behind, and memory, threads and file descriptors are flat.")


def _progress(soak, seconds):
    usages = [f"; {name}: {_words(each[-1])}" for name, each in soak.samples.items() if each]
    done = f"{seconds:5.0f} s: {soak.cycles.started} cycles, {soak.faults.total()} faults"
    return done + "".join(usages)


def _summarise(soak):
    for title, counts in (
        ("Claims", soak.cycles.kinds),
        ("Faults", soak.faults),
        ("Calls that were tried again", soak.cycles.errors),
    ):
        print(f"{title}: {', '.join(f'{name} {count}' for name, count in counts.most_common())}")
    print(f"Claims deleted with no unprepare: {soak.cycles.abandoned}")
    for name, samples in soak.samples.items():
        if samples:
            early, late = map(_words, usage.early_and_late(samples))
            print(f"The {name}: early {early}; late {late}", flush=True)


def _words(sample):
    return "{:g} MiB, {:g} threads, {:g} descriptors".format(*sample)


if __name__ == "__main__":
    main()
