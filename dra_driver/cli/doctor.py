"""`gpu-dra doctor`: its options, and how a report is shown."""

import json
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from dra_driver.doctor.report import Report, examine
from dra_driver.driver_root import DriverLocation
from dra_driver.models.inventory import Inventory

_POD_HOST_ROOT = Path("/host-root")


def doctor(
    driver_root: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            readable=False,
            help="Check this folder, as seen from here. Default: the root that the plugin uses.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Check this node's NVIDIA driver, GPUs and MPS. Exits 1 if there is a problem.

    Run it on the node, or in the kubelet plugin's pod, whose settings it reads.
    """
    report = examine(
        _location(driver_root),
        alt_proc_devices=os.environ.get("ALT_PROC_DEVICES") or None,
        wants_mps="mpssupport=false" not in _feature_gates(),
        carves="dynamicmig=true" in _feature_gates(),
    )
    if as_json:
        print(json.dumps(report.to_json(), indent=2))
    else:
        # Soft wrapping leaves each path and message on one line, for grep and for copying.
        console = Console(soft_wrap=True, highlight=False)
        for line in (*_findings(report), Text(), *_verdict(report)):
            console.print(line)
    raise typer.Exit(1 if report.problems else 0)


def _location(driver_root: Path | None) -> DriverLocation:
    default_host_root = _POD_HOST_ROOT if _POD_HOST_ROOT.is_dir() else Path("/")
    host_root = _path_from("HOST_ROOT") or default_host_root
    if driver_root is not None:
        folder = Path(os.path.abspath(driver_root))
        return DriverLocation(host_root, PurePosixPath(folder), folder)
    configured = _path_from("NVIDIA_DRIVER_ROOT") or _path_from("HOST_DRIVER_ROOT")
    root = PurePosixPath(configured) if configured else None
    return DriverLocation(host_root, root, _path_from("DRIVER_ROOT_CTR_PATH"))


def _path_from(variable: str) -> Path | None:
    return Path(value) if (value := os.environ.get(variable)) else None


def _feature_gates() -> list[str]:
    return os.environ.get("FEATURE_GATES", "").replace(" ", "").lower().split(",")


def _findings(report: Report) -> Iterator[Text]:
    yield _section("Driver", _describe_driver(report))
    width = max(map(len, report.paths))
    for name, path in report.paths.items():
        yield Text.assemble(f"  {name:{width}}  ", path or ("missing", "red"))
    if report.inventory is None:
        yield _section("GPUs", "unknown, as NVML cannot start")
    else:
        yield _section("GPUs", str(len(report.inventory.gpus)))
        yield from map(Text, _describe_gpus(report.inventory))
    yield _section("MPS", report.mps)


def _describe_driver(report: Report) -> str:
    if report.files is None:
        return "none found"
    inventory = report.inventory or Inventory()
    version = inventory.driver_version or report.files.version or "of unknown version"
    cuda = f" (CUDA {inventory.cuda_driver_version})" if inventory.cuda_driver_version else ""
    return f"{version}{cuda} in {report.files.root.host_path}"


def _describe_gpus(inventory: Inventory) -> Iterator[str]:
    for gpu in inventory.gpus:
        mode = "MIG mode" if gpu.mig_enabled else None
        yield _row("  ", gpu.name, gpu.product_name, _size(gpu.memory_bytes), mode, gpu.uuid)
        for device in inventory.devices.values():
            if device.mig and device.gpu == gpu:
                size = _size(device.memory_bytes)
                yield _row("    ", device.name, device.mig.profile, size, device.uuid)


def _verdict(report: Report) -> Iterator[Text]:
    if not report.problems:
        yield Text("No problems found.", "green")
    for problem, following in zip(report.problems, (*report.problems[1:], None), strict=False):
        yield Text.assemble((f"{problem.reason}: ", "bold red"), problem.message)
        if following is None or following.remedy != problem.remedy:
            yield Text.assemble(("  Fix: ", "bold"), problem.remedy)


def _section(title: str, summary: str) -> Text:
    return Text.assemble((f"{title}: ", "bold"), summary)


def _row(indent: str, *cells: str | None) -> str:
    return indent + "  ".join(filter(None, cells))


def _size(memory_bytes: int | None) -> str | None:
    return None if memory_bytes is None else f"{memory_bytes >> 20} MiB"
