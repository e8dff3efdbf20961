"""Searching distributions that no fixture describes, and roots with odd contents."""

import os
from pathlib import PurePosixPath

import pytest

from dra_driver.driver_root import DriverRoot, inspect_driver_root
from tests.rig.roots.binaries import elf, ld_so_cache

NVML, CUDA = "libnvidia-ml.so.1", "libcuda.so.1"


class Root:
    def __init__(self, folder):
        self.folder = folder

    def path(self, name):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def library(self, folder, soname, version="550.54", link=True):
        name = f"{soname.partition('.so')[0]}.so.{version}"
        self.path(f"{folder}/{name}").write_bytes(elf("x86_64", soname))
        if link:
            self.path(f"{folder}/{soname}").symlink_to(name)

    def inspect(self):
        return inspect_driver_root(DriverRoot(PurePosixPath("/"), self.folder), machine="x86_64")

    def found(self):
        files = self.inspect()
        return {file.name: str(file.host_path) for file in files.libraries + files.programs}


@pytest.fixture
def root(tmp_path):
    return Root(tmp_path / "root")


def test_a_root_that_does_not_exist_is_empty(root):
    files = root.inspect()

    assert (files.libraries, files.programs, files.version) == ((), (), None)


@pytest.mark.parametrize("form", ["old", "compat", "new"])
def test_the_cache_leads_to_an_unlisted_folder_ahead_of_the_defaults(form, root):
    root.library("usr/lib64", NVML, "535.10")
    root.library("vendor/gpu/lib", NVML)
    root.path("vendor/gpu/bin/nvidia-smi").write_bytes(elf("x86_64"))
    root.path("etc/ld.so.cache").write_bytes(ld_so_cache([f"/vendor/gpu/lib/{NVML}"], form))

    assert root.found() == {
        NVML: "/vendor/gpu/lib/libnvidia-ml.so.550.54",
        "nvidia-smi": "/vendor/gpu/bin/nvidia-smi",
    }


def test_a_stale_cache_does_no_harm(root):
    root.library("usr/lib64", NVML)
    root.path("etc/ld.so.cache").write_bytes(ld_so_cache([f"/removed/{NVML}"]))

    assert NVML in root.found()


def test_ld_so_conf_is_followed_through_includes_even_in_a_circle(root):
    root.library("vendor/lib", NVML)
    root.library("disabled", CUDA)
    root.path("etc/ld.so.conf").write_text("# /disabled\ninclude /none ld.so.conf.d/*.conf\n")
    root.path("etc/ld.so.conf.d/a.conf").write_text("include /etc/ld.so.conf /etc/m*/gpu\n")
    root.path("etc/ld.so.conf.d/b.conf.off").write_text("/disabled\n")
    root.path("etc/more/gpu").write_text("  /vendor/lib/  # the driver\n")

    assert list(root.found()) == [NVML]


def test_the_link_decides_between_versions_and_other_versions_are_left(root):
    for soname in (NVML, CUDA, "libnvcuvid.so.1"):
        root.library("usr/lib64", soname, "535.10", link=soname == NVML)
        root.library("usr/lib64", soname, "550.54", link=soname != NVML)
    root.library("usr/lib64", "libnvoptix.so.1", "550.54")

    assert sorted(root.found().values()) == [
        f"/usr/lib64/{stem}.so.535.10" for stem in ("libcuda", "libnvcuvid", "libnvidia-ml")
    ]


def test_without_links_the_newest_version_is_taken(root):
    for version in ("550.9", "550.127.05", "535.261.03"):
        root.library("lib64", NVML, version, link=False)

    assert root.inspect().version == "550.127.05"


def test_a_libcuda_of_another_version_is_explained(root):
    root.library("usr/lib64", NVML)
    root.library("usr/lib64", CUDA, "535.10")

    assert "libcuda.so.535.10 does not belong to driver 550.54" in (
        root.inspect().describe_missing(CUDA)
    )


def test_the_cuda_toolkits_files_are_not_the_drivers(root):
    root.library("usr/lib64", NVML)
    root.library("usr/lib64", CUDA)
    root.library("usr/lib64", "libnvidia-container.so.1", "1.17.8")
    root.library("usr/lib64", "libcudart.so.12", "12.4.127")
    root.library("cuda/compat", CUDA, "580.65")
    root.path(f"cuda/stubs/{NVML}").write_bytes(elf("x86_64", NVML))
    root.path("etc/ld.so.conf").write_text("/cuda/stubs\n/cuda/compat\n")

    assert root.found() == {
        CUDA: "/usr/lib64/libcuda.so.550.54",
        NVML: "/usr/lib64/libnvidia-ml.so.550.54",
    }


def test_an_unversioned_copy_does_not_stand_in_for_the_drivers_libcuda(root):
    root.library("usr/lib64", NVML)
    root.library("usr/lib64", CUDA)
    root.path(f"first/{CUDA}").write_bytes(elf("x86_64", CUDA))
    root.path("etc/ld.so.conf").write_text("/first\n")

    assert root.found()[CUDA] == "/usr/lib64/libcuda.so.550.54"


def test_a_separately_versioned_library_follows_its_link(root):
    root.library("usr/lib64", NVML)
    root.library("usr/lib64", "libnvidia-egl-gbm.so.1", "1.1.0", link=False)
    root.library("usr/lib64", "libnvidia-egl-gbm.so.1", "1.1.2")

    assert root.found()["libnvidia-egl-gbm.so.1"].endswith(".so.1.1.2")


def test_a_soname_that_is_a_path_is_refused(root):
    root.library("lib64", NVML)
    root.path("lib64/libnvidia-odd.so.550.54").write_bytes(elf("x86_64", "../bin/sh"))

    assert list(root.found()) == [NVML]


@pytest.mark.parametrize("absolute", [True, False])
def test_no_link_leads_out_of_the_root(absolute, root, tmp_path):
    (tmp_path / "outside").write_bytes(elf("x86_64", NVML))
    root.path(f"lib64/{NVML}").symlink_to(tmp_path / "outside" if absolute else "../../outside")

    assert root.found() == {}
    assert "leads to no file inside the root" in root.inspect().describe_missing(NVML)


def test_loops_and_pipes_are_passed_over(root):
    root.path(f"lib64/{NVML}").symlink_to("/lib64/again")
    root.path("lib64/again").symlink_to(NVML)
    root.path("lib").symlink_to("lib")
    os.mkfifo(root.path("etc/ld.so.cache"))
    os.mkfifo(root.path("bin/nvidia-smi"))
    root.library("usr/lib", NVML)

    assert root.found() == {NVML: "/usr/lib/libnvidia-ml.so.550.54"}


def test_a_library_that_is_still_being_written_counts_once_it_is_whole(root):
    whole = elf("x86_64", CUDA)
    root.library("lib64", NVML)
    root.path("lib64/libcuda.so.550.54").write_bytes(whole[:-20])
    files = root.inspect()
    assert "incomplete" in files.describe_missing(CUDA)

    root.path("lib64/libcuda.so.550.54").write_bytes(whole)

    assert not files.is_current()
    assert CUDA in root.found()


def test_a_program_is_preferred_to_a_wrapper_script(root):
    root.path("usr/bin/nvidia-smi").write_text("#!/bin/sh\n")
    assert root.found() == {"nvidia-smi": "/usr/bin/nvidia-smi"}

    root.path("opt/bin/nvidia-smi").write_bytes(elf("x86_64"))
    assert root.found() == {"nvidia-smi": "/opt/bin/nvidia-smi"}


def test_programs_are_found_beside_a_linked_nvidia_smi(root):
    for name in ("nvidia-smi", "nvidia-cuda-mps-server"):
        root.path(f"vendor/tools/{name}").write_bytes(elf("x86_64"))
    root.path("usr/bin/nvidia-smi").symlink_to("/vendor/tools/nvidia-smi")

    assert root.found()["nvidia-cuda-mps-server"] == "/vendor/tools/nvidia-cuda-mps-server"
