"""One controller for thousands of nodes."""

import contextlib
import itertools
import json
import math
import re
import time
from statistics import median

from tests.bench.controller.fleet import Fleet
from tests.bench.controller.publishing import PATIENCE_SECONDS, model_slice, publish
from tests.bench.measuring import children, cpu_seconds, interleaved, resident_mib, timed_ms
from tests.bench.plugin.caller import NAMESPACE
from tests.bench.plugin.process import PluginProcess
from tests.bench.report import Row
from tests.bench.site import Site

_FEW = 50
_SCRAPE_SECONDS = 30


def measure(options):
    size = options.nodes
    with Site(options.k8s) as site:
        fleet = Fleet(site)
        if "publish" in options.rows:
            yield from _publishing(site, fleet, size)
        else:
            fleet.grow_to(size)
            _start_and_settle(site, fleet).stop()
        before, started = site.writes(), time.perf_counter()
        controller = _start_and_settle(site, fleet)
        seconds = time.perf_counter() - started
        if "restart" in options.rows:
            work = f"restart the controller at {size:,} nodes"
            yield _writes(work, site.writes() - before)
            yield Row(f"{work}: until it has checked them all", seconds, "s")
            memory = resident_mib(controller.pid, peak=True)
            yield Row(f"{work}: its peak memory", memory, "MiB", most=400)
        if "change" in options.rows:
            yield _one_change(site, fleet, options)
        if "idle" in options.rows:
            yield from _idle(site, controller, options.idle_seconds)


def _publishing(site, fleet, size):
    model, tenth = model_slice(site, fleet), size // 10
    small = publish(site, fleet, model, tenth)
    fleet.delete_slices([each["metadata"]["name"] for each in site.api.list("resourceslices")])
    large = publish(site, fleet, model, size)
    yield Row(f"publish {tenth:,} nodes of 8 GPUs", small.seconds, "s", small.floor_seconds)
    work = f"publish {size:,} nodes of 8 GPUs"
    yield Row(work, large.seconds, "s", large.floor_seconds, most_times=1.5)
    work = f"the same, against {tenth:,} nodes"
    yield Row(work, large.seconds, "s", small.seconds, most_times=10)
    # The two sizes cannot take turns, so a change in load shows in that row, and less in this.
    cpu = f"the controller's CPU time meanwhile, against {tenth:,} nodes"
    yield Row(cpu, large.cpu_seconds, "s", small.cpu_seconds, most_times=10)
    yield Row("the controller's peak memory meanwhile", large.peak_mib, "MiB", most=400)
    yield Row(work, large.peak_mib, "MiB", small.peak_mib, most_times=10)
    work = "a node that joins meanwhile, against the rest of the queue"
    yield Row(work, large.newcomer_seconds, "s", large.queue_seconds, most_times=0.1)


def _writes(work, counts):
    which = f" ({', '.join(counts)})" if counts else ""
    return Row(f"{work}: writes but the Lease{which}", counts.total(), "writes", most=0)


def _start_and_settle(site, fleet):
    controller = site.start_controller()

    def has_settled():
        gauges = dict(re.findall(r"(?m)^gpu_dra_controller_(\w+) (\S+)$", controller.metrics()))
        checked = float(gauges.get("reconcile_duration_seconds_count", 0)) >= len(fleet.uids)
        is_quiet = checked and not float(gauges["queue_length"])
        return is_quiet and fleet.slice_count() == len(fleet.uids)

    controller.wait_for(has_settled, "the controller to check every node", PATIENCE_SECONDS, 0.25)
    return controller


def _one_change(site, fleet, options):
    with Site(options.k8s) as small_site:
        few = Fleet(small_site)
        few.grow_to(_FEW)
        _start_and_settle(small_site, few)
        with _changes(small_site, few) as among_few, _changes(site, fleet) as among_many:
            samples = interleaved([among_few, among_many], math.ceil(options.samples / 5))
    floor, figure = map(median, samples)
    work = f"one node changes among {len(fleet.uids):,}, against {_FEW}"
    return Row(work, figure, "ms", floor, most_times=2)


@contextlib.contextmanager
def _changes(site, fleet):
    """Yields a sampler: from the report of a fault, or of its end, until the slice shows it."""
    path = site.api.path("resourceslices")
    version = site.api.request("GET", path, query={"limit": 1})["metadata"]["resourceVersion"]
    query = {"watch": "true", "resourceVersion": version, "timeoutSeconds": PATIENCE_SECONDS}
    response = site.api.request("GET", path, query=query, stream=True)
    nodes, faulty = itertools.cycle(fleet.uids), set()
    changed = (json.loads(line)["object"]["spec"]["nodeName"] for line in response)

    def change(name):
        faulty.symmetric_difference_update({name})
        fleet.set_faulty(name, name in faulty)
        if name not in changed:
            raise TimeoutError(f"the slice of {name} did not change")

    with contextlib.closing(response):
        yield lambda: timed_ms(change, next(nodes))
        for name in list(faulty):
            change(name)


def _idle(site, controller, seconds):
    site.plane.create_namespace(NAMESPACE)
    with PluginProcess(site) as plugin:
        for device in plugin.devices:
            plugin.caller.prepare(plugin.caller.allocate(device))
        time.sleep(5)  # for the writes that follow from those claims
        services = {"controller": controller, "plugin with its NVML child": plugin.service}
        (child,) = children(plugin.service.pid)
        child_before = cpu_seconds(child)
        writes, started = site.writes(), time.monotonic()
        before = {name: cpu_seconds(service.pid) for name, service in services.items()}
        while (left := started + seconds - time.monotonic()) > 0:
            time.sleep(min(left, _SCRAPE_SECONDS))
            for service in services.values():
                service.wait_for(service.metrics, "its metrics")
        used = {name: cpu_seconds(service.pid) - before[name] for name, service in services.items()}
        work = f"idle for {seconds} s"
        yield _writes(work, site.writes() - writes)
        for name, cpu in used.items():
            yield Row(f"{work}: {name}, of one core", 100 * cpu / seconds, "%", most=1)
        share = 100 * (cpu_seconds(child) - child_before) / seconds
        yield Row(f"{work}: of that the child, where the simulated NVML polls", share, "%")
