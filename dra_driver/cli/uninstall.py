"""The commands of the Jobs that Helm runs before and after it deletes the release."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from dra_driver.cli.cleanup import Cleanup, Kubeconfig
from dra_driver.kube import errors

# The client is imported late, as it would add half a second to the start of every command.
if TYPE_CHECKING:
    from dra_driver.kube.client import KubeClient

_CONTROLLER_STOP_SECONDS = 45

Namespace = Annotated[str, typer.Option(envvar="NAMESPACE", help="The release's namespace.")]


def uninstall_check(
    kubeconfig: Kubeconfig = None,
    namespace: Namespace = "gpu-dra-driver",
    pod_name: Annotated[str, typer.Option(envvar="POD_NAME", hidden=True)] = "",
    pod_uid: Annotated[str, typer.Option(envvar="POD_UID", hidden=True)] = "",
) -> None:
    """List the pods that hold a GPU, and exit 1 if there is one. `helm uninstall` runs this."""
    from dra_driver.kube.events import EventRecorder, Subject
    from dra_driver.removal.claims import gpus_in_use
    from dra_driver.removal.cluster import ClusterSurvey

    with _connected(kubeconfig) as client:
        claims = ClusterSurvey(client).claims_that_need_the_driver()
    if not claims:
        print("No GPU is in use.")
        return
    problem = gpus_in_use(claims)
    print("The driver cannot be uninstalled, as GPUs are in use by:")
    print(*(f"  {claim}" for claim in claims), sep="\n")
    print(f"To go on, {problem.remedy}.")
    # Helm has marked the release as uninstalling by now, and refuses to upgrade such a one.
    print("To keep the driver, run `helm rollback` to the current revision.", flush=True)
    if pod_name:
        # Before 3.18 Helm shows no log, and not every user may read one.
        events = EventRecorder(client, "gpu-dra-uninstall")
        events.start()
        events.warn(Subject("Pod", pod_name, pod_uid, namespace), problem)
        events.stop()
    raise typer.Exit(1)


def uninstall_sweep(kubeconfig: Kubeconfig = None, namespace: Namespace = "gpu-dra-driver") -> None:
    """Remove the slices, idle MPS daemons and Lease of a release that Helm has just deleted."""
    from dra_driver.removal.cluster import ClusterSurvey

    run = Cleanup(act=True)
    with _connected(kubeconfig) as client:
        survey = ClusterSurvey(client)
        # A controller would put back what is removed. The wait is bounded, as a pod on a lost
        # node never ends; that one has lost its role with the release, and can write nothing.
        deadline = time.monotonic() + _CONTROLLER_STOP_SECONDS
        while survey.running_controllers(namespace) and time.monotonic() < deadline:
            time.sleep(0.5)
        run.handle("Cluster", survey.made_at_run_time(namespace))
    raise typer.Exit(0 if run.complete else 1)


@contextmanager
def _connected(kubeconfig: str | None) -> Iterator["KubeClient"]:
    from dra_driver.kube.client import KubeClient

    try:
        yield KubeClient(kubeconfig)
    except (errors.ApiError, errors.CredentialsError) as error:
        typer.echo(f"Cannot tell what is in use: {error}", err=True)
        raise typer.Exit(1) from error
