"""Prometheus's own rule checker, from the machine's apt mirror: conda-forge's build lacks it."""

import shutil
import tempfile
from pathlib import Path

from tests.rig.fetch.apt import distribution, private_apt
from tests.rig.fetch.cache import cached


def promtool():
    return cached(f"promtool-{distribution()[1]}", _fetch) / "promtool"


def _fetch(folder):
    family, codename = distribution()
    component = "universe" if family == "ubuntu" else "main"
    with private_apt([codename], [component]) as apt, tempfile.TemporaryDirectory() as unpacked:
        # Later releases have it in a package of its own.
        offered = {it["Package"] for it in apt.describe("^prom(tool|etheus)$")}
        apt.unpack(["promtool" if "promtool" in offered else "prometheus"], Path(unpacked))
        shutil.copy(Path(unpacked) / "usr/bin/promtool", folder)
