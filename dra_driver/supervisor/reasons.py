"""Why an MPS control daemon is not serving."""

from dra_driver.problems import Reason


class MpsReason(Reason):
    PROGRAM_CANNOT_RUN = "MpsProgramCannotRun"
    PIPE_FOLDER_UNUSABLE = "MpsPipeFolderUnusable"
    PIPE_FOLDER_BUSY = "MpsPipeFolderBusy"
    DAEMON_EXITED = "MpsDaemonExited"
    DAEMON_NOT_ANSWERING = "MpsDaemonNotAnswering"
    SERVER_FAULTED = "MpsServerFaulted"
    LIMIT_NOT_APPLIED = "MpsLimitNotApplied"
    SUPERVISOR_FAILED = "MpsSupervisorFailed"
