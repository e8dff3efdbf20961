"""Find NVIDIA's files on a node, by reading alone: no shell, chroot or ldconfig, and no write."""

from dra_driver.driver_root.files import DriverFile, DriverFiles
from dra_driver.driver_root.kernel import Kernel
from dra_driver.driver_root.links import link_privately
from dra_driver.driver_root.locate import DriverLocation, inspect_location, locate_driver
from dra_driver.driver_root.reasons import DriverRootReason
from dra_driver.driver_root.root import DriverRoot
from dra_driver.driver_root.search.inspection import inspect_driver_root

__all__ = [
    "DriverFile",
    "DriverFiles",
    "DriverLocation",
    "DriverRoot",
    "DriverRootReason",
    "Kernel",
    "inspect_driver_root",
    "inspect_location",
    "link_privately",
    "locate_driver",
]
