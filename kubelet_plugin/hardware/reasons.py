from dra_driver.problems import Reason


class HardwareReason(Reason):
    DRIVER_BEING_READ = "DriverBeingRead"
    GPU_BUSY = "GpuBusy"
    GPU_FAULTY = "GpuFaulty"
    GPU_SETTING_FAILED = "GpuSettingFailed"
    GPU_UNREACHABLE = "GpuUnreachable"
    MIG_CHANGE_REFUSED = "MigChangeRefused"
