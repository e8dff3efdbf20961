from dra_driver.problems import Reason


class CdiReason(Reason):
    DEVICE_NODE_UNKNOWN = "DeviceNodeUnknown"
