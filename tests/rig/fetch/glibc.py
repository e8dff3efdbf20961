"""A glibc that is not the one a container's image has, as Talos keeps one beside the driver."""

import platform
import shutil
from functools import cache

from tests.rig.fetch.apt import distribution, private_apt
from tests.rig.fetch.cache import cached

RELEASES = {"debian": ("trixie", "bookworm"), "ubuntu": ("noble", "jammy")}
NAMES = ("ld-linux-*", "libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1")


@cache
def foreign_glibc(image_release=None):
    """A folder with the loader and libraries of a release other than `image_release`.

    That is a code name, by default the machine's, whose files the local cluster's pods run on.
    """
    family, codename = distribution()
    release = next(name for name in RELEASES[family] if name != (image_release or codename))

    def fetch(folder):
        unpacked = folder / "unpacked"
        with private_apt([release], ["main"]) as apt:
            apt.unpack(["libc6"], unpacked)
        for name in NAMES:
            path = next(path for path in unpacked.rglob(name) if not path.is_symlink())
            path.rename(folder / path.name)
        shutil.rmtree(unpacked)

    return cached(f"glibc-{release}-{platform.machine()}", fetch)
