from dra_driver.problems import Reason


class NvmlReason(Reason):
    DRIVER_NOT_LOADED = "DriverNotLoaded"
    DRIVER_VERSION_MISMATCH = "DriverVersionMismatch"
    NVML_FAILED = "NvmlFailed"
    NO_GPUS = "NoGpus"
    GPU_UNREADABLE = "GpuUnreadable"
    GPU_PARTLY_READ = "GpuPartlyRead"
    GPU_ACCESS_DENIED = "GpuAccessDenied"
    GPU_NEEDS_RESET = "GpuNeedsReset"
    MIG_MODE_PENDING = "MigModePending"
    NO_MIG_DEVICES = "NoMigDevices"
