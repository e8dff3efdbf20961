"""The Registration service, which tells the kubelet where the plugin is."""

import logging
from collections.abc import Callable
from pathlib import Path

import grpc

from dra_driver.names import DRIVER_NAME
from dra_driver.problems import Problem
from kubelet_plugin.reasons import NodeReason
from kubelet_plugin.wire.generated import registration_pb2 as pb

log = logging.getLogger(__name__)
# A kubelet takes the first that it knows.
_VERSIONS = ("v1.DRAPlugin", "v1beta1.DRAPlugin", "v1alpha1.DRAResourceHealth")


class RegistrationService:
    def __init__(self, endpoint: Path, on_change: Callable[[], None]) -> None:
        self._endpoint, self._on_change = endpoint, on_change
        self.problem: Problem | None = None

    def handler(self) -> grpc.GenericRpcHandler:
        return grpc.method_handlers_generic_handler(
            "pluginregistration.Registration",
            {
                "GetInfo": grpc.unary_unary_rpc_method_handler(
                    self._info, pb.InfoRequest.FromString, pb.PluginInfo.SerializeToString
                ),
                "NotifyRegistrationStatus": grpc.unary_unary_rpc_method_handler(
                    self._notify,
                    pb.RegistrationStatus.FromString,
                    pb.RegistrationStatusResponse.SerializeToString,
                ),
            },
        )

    def _info(self, request: pb.InfoRequest, context: grpc.ServicerContext) -> pb.PluginInfo:
        return pb.PluginInfo(
            type="DRAPlugin",
            name=DRIVER_NAME,
            endpoint=str(self._endpoint),
            supported_versions=_VERSIONS,
        )

    def _notify(
        self, status: pb.RegistrationStatus, context: grpc.ServicerContext
    ) -> pb.RegistrationStatusResponse:
        if status.plugin_registered:
            log.info("registered with the kubelet")
            self.problem = None
        else:
            self.problem = Problem(
                NodeReason.NOT_REGISTERED,
                f"the kubelet refused the plugin: {status.error}",
                "enable the kubelet's feature gate DynamicResourceAllocation",
            )
        self._on_change()
        return pb.RegistrationStatusResponse()
