from dra_driver.problems import Reason


class StateReason(Reason):
    UNREADABLE = "StateUnreadable"
    TOO_NEW = "StateTooNew"
    NOT_WRITABLE = "DiskNotWritable"
    CANNOT_MOUNT = "MpsMountFailed"
