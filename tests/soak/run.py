"""Twenty rounds, each of which must leave the node clean.

A restart would hide a leak in the process. So only the first four rounds kill the plugin, and one
process, whose usage is sampled after each round, serves the other sixteen.
"""

import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from random import Random

from dra_driver.names import DAEMON_LABEL
from tests.rig.cluster.cluster import DRIVER_NAMESPACE
from tests.rig.cluster.node import PLUGIN_FOLDER
from tests.rig.cluster.waiting import wait_for
from tests.rig.faults.bench import MIG_GPU
from tests.soak import mishaps, usage
from tests.soak.cycles import Cycles, SoakFailure

ROUNDS, ROUNDS_WITH_KILLS = 20, 4
_CYCLES_PER_FAULT = 25
_HELD_THROUGH_UPHEAVALS = ("mps", "mps-half", "time-sliced", "plain", "carved-mps")
_OWN_FILES = {"claims", "daemons", "dra.sock", "health.json", "plugin.lock"}


class Soak:
    def __init__(self, bench, seed):
        self._bench, self._random = bench, Random(seed)
        self._gpus = range(MIG_GPU)
        wait_for(lambda: _is_whole(bench.node.slices()), "the node's slices")
        self._offered = bench.node.devices().keys()
        self._controllers = bench.cluster.controllers()
        self.cycles, self.faults = Cycles(bench), Counter()
        self.samples = {"plugin": [], "controller": []}

    def run(self, total):
        """Yields after each round. Raises SoakFailure or TimeoutError."""
        for number in range(ROUNDS):
            until = total * (number + 1) // ROUNDS
            if number < len(mishaps.UPHEAVALS):
                self._hold_through(mishaps.UPHEAVALS[number], until)
            has_kills = number < ROUNDS_WITH_KILLS
            self._churn(mishaps.WITH_KILLS if has_kills else mishaps.PASSING, until)
            wait_for(lambda: not self._leaks(), lambda: f"these to go: {self._leaks()}", 180, 1)
            self._check_the_services()
            if not has_kills:
                self._sample()
            yield
        for service, samples in self.samples.items():
            if grown := usage.growth(samples):
                raise SoakFailure(f"the {service} leaks: {', '.join(grown)}")

    def _hold_through(self, upheaval, until):
        held = []
        for gpu, kind in enumerate(_HELD_THROUGH_UPHEAVALS):
            held += self.cycles.hold(kind, gpu, until)
        self._strike(upheaval)
        for claim, _ in held:
            self.cycles.prepare(claim)
        self.cycles.check(held)
        for claim, _ in held:
            self.cycles.end(claim)

    def _churn(self, weights, until):
        due = self.cycles.started
        with ThreadPoolExecutor(len(self._gpus)) as pool:
            lanes = [
                pool.submit(self.cycles.run, gpu, Random(self._random.random()), until)
                for gpu in self._gpus
            ]
            try:
                while lanes:
                    ended, lanes = wait(lanes, 0.05, FIRST_EXCEPTION)
                    for lane in ended:
                        lane.result()
                    self._check_the_plugin_runs()
                    if due <= self.cycles.started < until:
                        self._strike(*self._random.choices(list(weights), list(weights.values())))
                        due += self._random.expovariate(1 / _CYCLES_PER_FAULT)
            except BaseException:
                self.cycles.stopping.set()
                raise
        self._bench.proxy.failure = None

    def _strike(self, mishap):
        if mishap(self._bench, self._random) is not False:
            self.faults[mishap.__name__.replace("_", " ")] += 1

    def _leaks(self):
        node, api = self._bench.node, self._bench.api
        files = {path.name for path in node.path(PLUGIN_FOLDER).iterdir()} - _OWN_FILES
        objects = [
            f"{resource}/{each['metadata']['name']}"
            for resource in ("replicasets", "pods")
            for each in api.list(resource, DRIVER_NAMESPACE, labels=DAEMON_LABEL)
        ]
        changed = [f"a change in the offer of {it}" for it in node.devices().keys() ^ self._offered]
        return [*self._bench.leftovers(), *files, *objects, *changed]

    def _check_the_plugin_runs(self):
        if (code := self._bench.process.exit_code()) is not None:
            raise SoakFailure(f"the plugin exited by itself, with status {code}")

    def _check_the_services(self):
        self._check_the_plugin_runs()
        if self._bench.cluster.controllers() != self._controllers:
            raise SoakFailure("a controller was restarted")
        _, found, rest = self._bench.log().partition("Traceback")
        if found:
            raise SoakFailure(f"the plugin logged an error that it did not foresee: {rest[:2000]}")

    def _sample(self):
        time.sleep(1)  # for the last fault's retries
        self.samples["plugin"].append(usage.at_rest(self._bench.process))
        # The larger is the leader, whichever that is by now.
        controllers = [usage.at_rest(each) for each in self._controllers.values()]
        self.samples["controller"].append(usage.peak(controllers))


def _is_whole(slices):
    return slices and all(it["spec"]["pool"]["resourceSliceCount"] == len(slices) for it in slices)
