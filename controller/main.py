"""The `gpu-dra-controller` command."""

import gc
import logging

from controller.service import Controller
from controller.settings import read_settings
from dra_driver import __version__
from dra_driver.kube.client import KubeClient
from dra_driver.kube.errors import CredentialsError
from dra_driver.logs import configure_logging
from dra_driver.metrics import serve_metrics
from dra_driver.probes import serve_probes
from dra_driver.shutdown import stop_on_signal

log = logging.getLogger(__name__)


def main() -> int:
    settings = read_settings()
    configure_logging(settings.log_verbosity)
    # A page of a list is 200,000 objects with no cycle. By default the collector would go through
    # them, and through all that is kept of the cluster, again and again.
    gc.set_threshold(100_000)
    stop = stop_on_signal()
    try:
        controller = Controller(KubeClient(settings.kubeconfig), settings)
    except CredentialsError as error:
        log.error("%s", error)
        return 1
    log.info("gpu-dra-controller %s starts in the namespace %s", __version__, settings.namespace)
    probes = serve_probes(
        settings.healthcheck_address,
        settings.healthcheck_port,
        ready=controller.is_ready,
        live=controller.is_live,
    )
    try:
        with probes, serve_metrics(settings.metrics, controller.metrics.registry):
            controller.run(stop)
    except OSError as error:
        log.error("%s", error)
        return 1
    return 0
