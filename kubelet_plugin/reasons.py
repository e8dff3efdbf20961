from dra_driver.problems import Reason


class ClaimReason(Reason):
    """Why a claim could not be prepared or unprepared."""

    API_REFUSED = "ApiServerRefused"
    API_UNAVAILABLE = "ApiServerUnavailable"
    BUSY = "ClaimBusy"
    CANCELLED = "PrepareCancelled"
    CLAIM_GONE = "ClaimNotFound"
    DEVICE_IN_USE = "DeviceInUse"
    DEVICE_NOT_FOUND = "DeviceNotFound"
    DEVICE_UNHEALTHY = "DeviceUnhealthy"
    FEATURE_DISABLED = "FeatureDisabled"
    INTERNAL = "InternalError"
    INVALID_CONFIG = "InvalidConfig"
    NOT_ALLOCATED = "ClaimNotAllocated"
    SPANS_GPUS = "RequestSpansSharedGpus"


class DaemonPodReason(Reason):
    """Why an MPS daemon's pod does not run, or does not end."""

    CRASHED = "MpsPodCrashed"
    IMAGE = "MpsImagePullFailed"
    NOT_READY = "MpsPodNotReady"
    NOT_STOPPED = "MpsPodNotStopped"
    REFUSED = "MpsPodRefused"
    UNSCHEDULABLE = "MpsPodUnschedulable"


class WorkloadReason(Reason):
    """Warnings on a pod that uses MPS."""

    DAEMON_RESTARTED = "MpsDaemonRestarted"
    OWN_SHM = "MpsShmConflict"
    SEVERAL_DAEMONS = "MpsSeveralDaemons"
    SEVERAL_SHARES = "MpsSeveralShares"
    SEVERAL_USERS = "MpsSeveralUsers"


class NodeReason(Reason):
    DEVICE_PLUGIN = "DevicePluginConflict"
    NODE_NOT_FOUND = "NodeNotFound"
    NOT_REGISTERED = "KubeletRefusedPlugin"
    CANNOT_SERVE = "PluginCannotServe"
    STOPPED = "PluginStopped"
