"""Why a pod is not scheduled."""

import pytest

from dra_driver.models.gpu_node import GpuNodeStatus
from dra_driver.problems import Problem
from tests.rig.cluster import manifests
from tests.rig.cluster.manifests import request
from tests.rig.cluster.node import GPU_TAINT
from tests.unit.controller.hardware import a100, status_of, xid
from tests.unit.inspection.world import ANY_SIZE, OURS, World, carvable, mig, share

QUARTERS = {"name": "quarters", "strategy": "MPS", "replicas": 4}
SAME_GPU = {"matchAttribute": "gpu.nvidia.com/parentUUID"}
NO_DRIVER = GpuNodeStatus(problems=[Problem("DriverNotFound", "no driver is in /", "install one")])


@pytest.fixture(params=["v1", "v1beta1"])
def world(request):
    return World(request.param)


def causes(world, *arguments):
    """Each finding as one text, by its reason."""
    findings = world.json("explain", "new", *arguments)["findings"]
    assert all(each["remedy"] for each in findings)
    return {
        each["reason"]: "\n".join([each["message"], *each["details"], each["remedy"]])
        for each in findings
    }


def the_cause(world, reason):
    found = causes(world)
    assert list(found) == [reason], found
    return found[reason]


def test_not_enough_memory_names_who_holds_it(world):
    world.add_node("a", status_of(a100()), ANY_SIZE, lacks=["1.35"])
    world.hold_share("chat", "10Gi", 25)
    world.hold_share("embed", "20Gi", 50, namespace="search")
    world.wait(share(memory="12Gi", compute=25), message="0/1 nodes. preemption: none")

    assert world.text("explain", "new").splitlines() == [
        "Pod team/new has no GPU yet: it is not scheduled.",
        "",
        "NotEnoughLeft: request gpu of claim new needs 12Gi of memory and 25% of compute, and no "
        "matching GPU has that much left",
        "  a gpu-0 has 9.5Gi of memory left, beside:",
        "    claim search/embed (pod embed): 20Gi of memory and 50% of compute",
        "    claim team/chat (pod chat): 10Gi of memory and 25% of compute",
        "  Fix: wait for one of these pods to end, or ask for no more than is left",
        "",
        "The scheduler says: 0/1 nodes.",
    ]


def test_a_capacity_that_is_left_out_is_all_of_it(world):
    world.add_node("a", status_of(a100()), ANY_SIZE)
    world.hold_share("chat", "10Gi", 25)
    world.wait(share(memory="1Gi"))

    assert "set compute in capacity.requests" in the_cause(world, "NotEnoughLeft")


def test_of_many_full_gpus_the_one_with_most_left_comes_first(world):
    for number in range(20):
        world.add_node(f"n{number}", status_of(a100()), ANY_SIZE)
        world.hold_share(f"p{number}", "30Gi" if number == 7 else "39Gi", 10, node=f"n{number}")
    world.wait(share(memory="12Gi", compute=10))

    lines = world.text("explain", "new").splitlines()

    assert lines[3] == "  n7 gpu-0 has 9.5Gi of memory left, beside:"
    assert "  (28 more lines with -o wide)" in lines
    assert "more lines" not in world.text("explain", "new", "-o", "wide")


@pytest.mark.parametrize("typed", ["gpu.nvidia.co", "nvidia.com"])
def test_a_misspelt_class(world, typed):
    world.add_node("a", status_of(a100()))
    world.wait(request(device_class=typed))

    assert "(did you mean gpu.nvidia.com?)" in the_cause(world, "NoSuchClass")


def test_a_class_with_no_device_points_to_those_that_have_some(world):
    world.add_class("shared", f"has({OURS}.deviceClassName)")
    world.add_node("a", status_of(a100()), QUARTERS | {"deviceClassName": "shared"})
    world.wait(request())

    assert "the devices on offer are in shared;" in the_cause(world, "NoDeviceMatches")


@pytest.mark.parametrize(
    ("where", "reason", "words"),
    [
        (
            f"{OURS}.brand == 'Nvidia' && {OURS}.productName.contains('H100') && true",
            "NoDeviceMatches",
            f"`{OURS}.productName.contains('H100')` is false for the 2 devices of class "
            "gpu.nvidia.com\nproductName is 'NVIDIA A100-SXM4-40GB' or 'Tesla T4'",
        ),
        (
            f"{OURS}.productName == 'Tesla T4' && "
            "device.capacity['gpu.nvidia.com'].memory.isGreaterThan(quantity('20Gi'))",
            "NoDeviceMatches",
            "for the 1 device that the rest allows\nmemory is 15Gi",
        ),
        (f"{OURS}.productname == 'T4'", "SelectorError", "(did you mean productName?)"),
        (f"{OURS}.nvlinkGroup == 'x'", "SelectorError", f"begin with `has({OURS}.nvlinkGroup) &&`"),
        ("device.attributes['nvidia.com'].brand == 'x'", "SelectorError", "ours is gpu.nvidia.com"),
        (f"{OURS}.cudaComputeCapability >= '8.0'", "SelectorError", ".compareTo(semver("),
    ],
)
def test_the_clause_that_fails_is_named(world, where, reason, words):
    t4 = a100(1, product_name="Tesla T4", memory_bytes=15 << 30)
    world.add_node("a", status_of(a100(nvlink_group="GPU-0"), t4))
    world.wait(request(where=where))

    assert words in the_cause(world, reason)


def test_a_class_that_lets_placeholders_through(world):
    world.add_class("a100", f"{OURS}.productName.contains('A100')")
    world.add_node("a", status_of(a100()), ANY_SIZE, lacks=["1.35"])
    world.wait(request(device_class="a100"))

    assert "class a100 does not rule out placeholder-0" in the_cause(world, "SelectorError")


def test_a_selector_that_cannot_be_evaluated_is_not_blamed(world):
    world.add_node("a", status_of(a100()))
    world.hold("train", "gpu-0")
    world.wait(request(where=f"{OURS}.uuid.charAt(0) == 'G'"))

    assert list(causes(world)) == ["DevicesHeld", "SelectorNotChecked"]


@pytest.mark.parametrize(
    ("policies", "asked", "reason", "words"),
    [
        ([ANY_SIZE], {"memory": "40Gi"}, "RequestTooLarge", "at most 39.5Gi of memory"),
        ([QUARTERS], {"memory": "11Gi"}, "RequestTooLarge", "at most 10Gi of memory"),
        ([ANY_SIZE], {"memroy": "1Gi"}, "NoDeviceMatches", "(did you mean memory?)"),
        ([], {"compute": 25}, "NoDeviceMatches", "add a policy with `strategy: MPS`"),
    ],
)
def test_a_capacity_that_no_device_has(world, policies, asked, reason, words):
    world.add_node("a", status_of(a100()), *policies)
    world.wait(share(**asked))

    assert words in the_cause(world, reason)


def test_whole_gpus_are_held_but_not_by_admin_access(world):
    world.add_node("a", status_of(a100()))
    world.hold("monitor", "gpu-0", adminAccess=True)
    world.hold("train", "gpu-0")
    world.wait(request())

    assert the_cause(world, "DevicesHeld").splitlines()[1:-1] == [
        "a gpu-0: claim team/train (pod train)"
    ]


def test_too_few_parts_are_free(world):
    world.add_node("a", status_of(a100()), QUARTERS)
    world.hold("most", *(f"gpu-0-mps-{part}-of-4" for part in "123"))
    world.wait(request(count=2), constraints=[SAME_GPU])

    assert "has 1 of 4 parts free, beside:\n  claim team/most" in the_cause(world, "DevicesHeld")


def test_more_gpus_than_one_node_has(world):
    for name in "ab":
        world.add_node(name, status_of(a100(0), a100(1)))
    world.wait(request(count=3))

    assert "a has 2 matching devices\nb has 2" in the_cause(world, "TooFewDevices")


def test_free_parts_lie_on_different_gpus(world):
    world.add_node("a", status_of(a100(0), a100(1)), QUARTERS)
    for gpu in "01":
        world.hold(f"p{gpu}", *(f"gpu-{gpu}-mps-{part}-of-4" for part in "123"))
    world.wait(request(count=2), constraints=[SAME_GPU])

    text = the_cause(world, "ConstraintUnmet")

    assert "enough devices are free" in text
    assert "a gpu-1: claim team/p1" in text


def test_the_constraint_that_no_devices_meet_is_named(world):
    world.add_node("a", status_of(a100(0, nvlink_group="GPU-0"), a100(1)))
    names = ("productName", "nvlinkGroup")
    constraints = [{"matchAttribute": f"gpu.nvidia.com/{name}"} for name in names]
    world.wait(request(count=2), constraints=constraints)

    text = the_cause(world, "ConstraintUnmet")

    assert "`matchAttribute: gpu.nvidia.com/nvlinkGroup`" in text
    assert "nvlinkGroup is not set on gpu-1" in text


def test_requests_that_fit_alone_but_not_together(world):
    world.add_node("a", status_of(a100(0), a100(1)))
    world.hold("train", "gpu-1")
    world.wait(request("first"), request("second"))

    assert "a gpu-1: claim team/train" in the_cause(world, "RequestsDoNotFitTogether")


def test_a_search_that_is_given_up_does_not_count_as_a_fit(world):
    world.add_node("a", status_of(a100()), QUARTERS | {"replicas": 30})
    world.wait(request("first", count=16), request("second", count=16))

    assert "too many ways" in the_cause(world, "NoDeviceAvailable")


def test_requests_whose_matches_are_on_different_nodes(world):
    world.add_node("a", status_of(a100()))
    world.add_node("b", status_of(a100(mig=1)))
    world.wait(request(), mig("1g.5gb", "small"))

    assert "request small of claim new: b" in the_cause(world, "RequestsDoNotFitTogether")


def test_every_choice_of_first_available_is_explained(world):
    world.add_node("a", status_of(a100(0), a100(1, mig=1)))
    world.hold("train", "gpu-0")
    world.hold("notebook", "gpu-1-mig-1g5gb-19-0")
    choices = [{"name": it, "deviceClassName": f"{it}.nvidia.com"} for it in ("gpu", "mig")]
    world.wait({"name": "any", "firstAvailable": choices})

    text = world.text("explain", "new")

    assert all(words in text for words in ("any/gpu", "team/train", "any/mig", "team/notebook"))


@pytest.mark.parametrize("counters_apart", [False, True])
def test_the_claims_that_hold_the_room_for_a_mig_device(world, counters_apart):
    world.add_node("a", status_of(carvable()), counters_apart=counters_apart)
    world.hold("in-the-way", "gpu-0-mig-1g5gb-19-1")
    world.hold("elsewhere", "gpu-0-mig-1g5gb-19-6")
    world.wait(mig("4g.20gb"))

    text = the_cause(world, "NoRoomToCarve")

    assert "gpu-0-mig-1g5gb-19-1: claim team/in-the-way" in text
    assert "elsewhere" not in text


def test_placements_that_overlap_are_not_counted_twice(world):
    world.add_node("a", status_of(carvable()))
    world.wait(mig("1g.5gb+me", count=2))

    assert "7 matching devices that overlap" in the_cause(world, "TooFewDevices")


@pytest.mark.parametrize("use_taints", [False, True])
def test_an_unhealthy_gpu_is_named_only_if_it_would_match(world, use_taints):
    faults = [xid("GPU-0"), xid("MIG-1-0", 48)]
    world.add_node("a", status_of(a100(0), a100(1, mig=1), faults=faults), use_taints=use_taints)
    world.wait(request())

    assert the_cause(world, "GpuUnhealthy").splitlines()[1:-1] == ["a gpu-0: XID 79"]


def test_a_nodes_driver_problem(world):
    world.add_node("a", NO_DRIVER)
    world.wait(request())

    assert the_cause(world, "DriverNotFound") == "on a, no driver is in /\ninstall one"


def test_a_problem_where_the_pod_may_not_run_is_left_out(world):
    world.add_node("a", status_of(a100()))
    world.add_node("b", NO_DRIVER)
    world.hold("train", "gpu-0")
    world.wait(request(), nodeSelector={"pool": "a"})

    the_cause(world, "DevicesHeld")


def test_a_notice_explains_an_empty_class(world):
    world.add_class("shared", f"has({OURS}.deviceClassName)")
    policy = ANY_SIZE | {"deviceClassName": "shared"}
    world.add_node("a", status_of(a100()), policy, lacks=["DRAConsumableCapacity"])
    world.wait(request(device_class="shared"))

    assert list(causes(world)) == ["NoConsumableCapacity", "NoDeviceMatches"]


def test_gpus_that_nobody_offers(world):
    world.add_node("a", status_of(a100()), offered=False)
    world.wait(request())

    assert "check that the controller" in the_cause(world, "GpusNotOffered")


def affinity(operator, *values):
    terms = [{"matchExpressions": [{"key": "pool", "operator": operator, "values": values}]}]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    return {"affinity": {"nodeAffinity": required}}


@pytest.mark.parametrize(
    ("node", "pod", "words"),
    [
        ({"taints": [GPU_TAINT]}, {"tolerations": []}, "[{key: nvidia.com/gpu, operator: Exists}]"),
        ({"unschedulable": True}, {}, "cordoned"),
        ({}, {"nodeSelector": {"pool": "b"}}, "needs the label pool=b"),
        ({}, affinity("NotIn", "a"), "node affinity"),
        ({}, affinity("Gt", "1"), "node affinity"),
    ],
)
def test_the_pod_may_not_run_where_the_gpu_is(world, node, pod, words):
    world.add_node("a", status_of(a100()), spec=node)
    world.wait(request(), **pod)

    assert words in the_cause(world, "NodeExcluded")


def test_a_shared_claim_pins_the_pod_to_its_node(world):
    world.add_node("a", status_of(a100()), spec={"unschedulable": True})
    world.add_node("b", status_of(a100()))
    world.hold("first", "gpu-0")
    world.add_pending(manifests.pod("new", "first"))

    text = world.text("explain", "new")

    assert "a has the GPUs, but the pod does not tolerate" in text
    assert "b has the GPUs, but claim first is allocated on a already" in text


def test_gpus_are_not_blamed_when_they_are_free(world):
    world.add_node("a", status_of(a100()), spec={"taints": [GPU_TAINT]})
    world.wait(request(), message="1 Insufficient cpu", **affinity("In", "a"))

    assert "a can give the pod its GPUs now" in the_cause(world, "WaitsForSomethingElse")


def test_a_node_narrows_the_question(world):
    for name in "ab":
        world.add_node(name, status_of(a100()))
    world.hold("train", "gpu-0")
    world.wait(request())

    assert list(causes(world, "--node", "a")) == ["DevicesHeld"]


def test_a_limit_is_explained_like_a_claim_where_a_class_serves_it(world):
    world.add_node("a", status_of(a100()))
    world.hold("train", "gpu-0")
    limited = manifests.container(resources={"limits": {"nvidia.com/gpu": "1"}})
    world.add_pending(manifests.pod("new", containers=[limited]))
    assert "DRAExtendedResource" in the_cause(world, "ExtendedResourceUnserved")

    world.objects["deviceclasses"][0]["spec"]["extendedResourceName"] = "nvidia.com/gpu"

    assert "the limit nvidia.com/gpu matches no device" in the_cause(world, "DevicesHeld")


@pytest.mark.parametrize(
    ("message", "reason", "words"),
    [
        ("request gpu: device class gpu.nvidia.co does not exist.", "NoSuchClass", "did you mean"),
        ("claim x: selector #0: CEL runtime error: no such key: a", "SelectorError", "key: a"),
        ("1 cannot allocate all claims", "NoDeviceAvailable", "team/train holds a gpu-0"),
        ("1 node(s) had untolerated taint {a.io/gpu: x}", "NodeExcluded", "key: a.io/gpu"),
    ],
)
def test_a_tenant_gets_what_the_schedulers_message_tells(world, message, reason, words):
    world.add_node("a", status_of(a100()))
    world.hold("train", "gpu-0")
    world.wait(request(), message=message)
    world.as_tenant()

    assert words in the_cause(world, reason)
    assert "you may not list gpunodes" in world.text("explain", "new")


@pytest.mark.parametrize(("tolerations", "blamed"), [([], True), ([{"operator": "Exists"}], False)])
def test_a_node_with_no_gpu_does_not_hide_a_taint_from_a_tenant(world, tolerations, blamed):
    message = "1 cannot allocate all claims, 1 node(s) had untolerated taint(s)."
    world.wait(request(), message=message, tolerations=tolerations)
    world.as_tenant()

    assert list(causes(world)) == ["NodeExcluded"] * blamed + ["NoDeviceAvailable"]


def test_a_tenant_is_told_of_a_misspelt_attribute(world):
    world.wait(request(where=f"{OURS}.productname == 'T4'"))
    world.as_tenant()

    assert "(did you mean productName?)" in causes(world)["LikelyMistake"]


def test_gpus_are_not_called_free_when_unseen_claims_may_hold_them(world):
    world.add_node("a", status_of(a100()))
    world.hold("train", "gpu-0", namespace="search")
    world.wait(request())
    world.forbidden = ("resourceclaims",)

    the_cause(world, "NoDeviceAvailable")
