from tests.rig.fetch.nvidia import choose_ubuntu_branch


def test_ubuntus_empty_transitional_packages_are_passed_over():
    sizes = {"470": 90_000, "535-server": 170_000, "550": 11, "570": 200_000}
    packages = [
        {"Package": f"libnvidia-compute-{branch}", "Installed-Size": str(size)}
        for branch, size in sizes.items()
    ]

    assert choose_ubuntu_branch(packages) == "535-server"
