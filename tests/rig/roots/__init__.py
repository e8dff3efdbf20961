"""The files that each kind of node has for its NVIDIA driver, reconstructed from public sources."""

from tests.rig.roots.install import install_driver, remove_driver
from tests.rig.roots.layouts import LAYOUTS, Layout

__all__ = ["LAYOUTS", "Layout", "install_driver", "remove_driver"]
