"""Options that a service takes as a flag or as an environment variable."""

import argparse
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from dra_driver import __version__


class MetricsEndpoint(NamedTuple):
    address: str
    port: int
    path: str


class Options(argparse.ArgumentParser):
    """`option("NODE_NAME", ...)` reads `--node-name`, else `$NODE_NAME`, into `node_name`.

    An empty variable counts as unset, as Helm renders an unset value that way.
    """

    def __init__(self, prog: str, description: str) -> None:
        super().__init__(prog=prog, description=description, allow_abbrev=False)
        self.add_argument("--version", action="version", version=f"{prog} {__version__}")

    def option(
        self,
        variable: str,
        help: str,
        *,
        default: str | None = None,
        parse: Callable[[str], Any] = str,
        required: bool = False,
        other_flags: tuple[str, ...] = (),
        other_variables: tuple[str, ...] = (),
    ) -> None:
        def checked(text: str) -> Any:
            try:
                return parse(text)
            except ValueError as error:
                raise argparse.ArgumentTypeError(f"(${variable}) {text!r}: {error}") from error

        given = (os.environ.get(name) for name in (variable, *other_variables))
        value = next(filter(None, given), default)
        source = f"${variable}" + (f", default {default}" if default else "")
        self.add_argument(
            "--" + variable.lower().replace("_", "-"),
            *other_flags,
            dest=variable.lower(),
            metavar=variable,
            type=checked,
            default=value,  # argparse parses a string default too
            required=required and value is None,
            help=f"{help} [{source}]".replace("%", "%%"),
        )

    def service_options(self) -> None:
        """What both services take."""
        self.option("KUBECONFIG", "kubeconfig file; unset in a pod")
        self.option("NAMESPACE", "the namespace of the Helm release", default="default")
        self.option("HEALTHCHECK_PORT", "port of the probes; -1 is off", default="-1", parse=int)
        self.option("HEALTHCHECK_ADDRESS", "address of the probes", default="127.0.0.1")
        self.option("HTTP_ENDPOINT", "[address]:port of the metrics; unset is off", parse=_endpoint)
        self.option("METRICS_PATH", "path of the metrics", default="/metrics")
        self.option("LOG_VERBOSITY", "6 or more logs every step", default="4", parse=int)


def metrics_endpoint(given: argparse.Namespace) -> MetricsEndpoint | None:
    """With no address of its own it takes that of the probes, which in a pod is the pod's."""
    if given.http_endpoint is None:
        return None
    address, port = given.http_endpoint
    return MetricsEndpoint(address or given.healthcheck_address, port, given.metrics_path)


def _endpoint(text: str) -> tuple[str, int]:
    address, colon, port = text.rpartition(":")
    if not (colon and port.isdecimal() and int(port) < 2**16):
        raise ValueError("must be like :8080 or 127.0.0.1:8080")
    return address.strip("[]"), int(port)


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise ValueError("must be true or false")
    return text.lower() in ("true", "1")


def comma_list(text: str) -> tuple[str, ...]:
    return tuple(filter(None, (item.strip() for item in text.split(","))))
