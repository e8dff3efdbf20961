from dra_driver.problems import Reason


class DriverRootReason(Reason):
    DRIVER_NOT_FOUND = "DriverNotFound"
    WRONG_DRIVER_ROOT = "WrongDriverRoot"
    DRIVER_FILE_MISSING = "DriverFileMissing"
    UVM_MODULE_NOT_LOADED = "UvmModuleNotLoaded"
