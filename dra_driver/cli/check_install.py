"""`gpu-dra check-install`, which `helm test` runs: its options."""

import time
from typing import Annotated

import typer

from dra_driver.cli.kubectl import Context, Kubeconfig, connected


def check_install(
    namespace: Annotated[
        str, typer.Option("--namespace", "-n", envvar="NAMESPACE", help="The release's namespace.")
    ] = "gpu-dra-driver",
    wait_seconds: Annotated[int, typer.Option(min=0, help="How long to wait for a pass.")] = 0,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Exit 1 unless a controller leads and each node with the plugin offers its GPUs."""
    from dra_driver.inspection.install import find_faults

    deadline = time.monotonic() + wait_seconds
    with connected(kubeconfig, context) as (reader, _):
        while (faults := list(find_faults(reader, namespace))) and time.monotonic() < deadline:
            time.sleep(2)
    print("\n".join(faults) or "A controller leads, and each node with the plugin offers its GPUs.")
    raise typer.Exit(1 if faults else 0)
