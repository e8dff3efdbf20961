"""What the cluster does with fields that are behind a feature gate."""

import logging
import math
import threading
import time
import uuid

from controller.slices.pool import Slice
from controller.slices.stored import read_slice
from dra_driver.kube import errors
from dra_driver.kube.client import KubeClient
from dra_driver.kube.resource_api import ResourceApi
from dra_driver.names import DRIVER_NAME

log = logging.getLogger(__name__)

# API servers disagree while a control plane is upgraded one machine at a time.
_DISTRUST_SECONDS = 600


class Capabilities:
    """A server drops a gated field without an error, so the only way to know is a dry run.

    It is made only when a device needs the field, so a healthy cluster sees none.
    """

    def __init__(self, client: KubeClient, api: ResourceApi) -> None:
        self._client, self._api = client, api
        self._lock = threading.Lock()
        self._keeps_taints: bool | None = None
        self._distrusted_until = -math.inf

    def keeps_taints(self, node_name: str, node_uid: str) -> bool:
        with self._lock:
            if time.monotonic() < self._distrusted_until:
                return False
            answer = self._keeps_taints
            if answer is None:
                answer = self._keeps_taints = self._try_taints(node_name, node_uid)
            return answer

    def distrust_taints(self) -> None:
        """A real write lost its taints, whatever the dry run said."""
        self._distrusted_until = time.monotonic() + _DISTRUST_SECONDS

    def forget(self) -> None:
        self._keeps_taints = None

    def _try_taints(self, node_name: str, node_uid: str) -> bool:
        taint = {"key": f"{DRIVER_NAME}/probe", "effect": "NoSchedule"}
        probe = Slice(
            name=f"probe-{uuid.uuid4()}",
            node_name=node_name,
            node_uid=node_uid,
            slice_count=1,
            devices=({"name": "probe", "taints": [taint]},),
        )
        resource = self._api.slices()
        try:
            answer = self._client.create(
                resource, probe.to_json(resource.api_version, 1), dry_run=True
            )
        except (errors.Unavailable, errors.NotServed):
            raise
        except errors.ApiError as error:
            log.warning("a dry run with a device taint was refused, so none is used: %s", error)
            return False
        stored = read_slice(answer | {"metadata": {"resourceVersion": ""} | answer["metadata"]})
        return stored is not None and stored.has_taints
