"""What an uninstall or a cleanup can report."""

from dra_driver.problems import Reason


class RemovalReason(Reason):
    GPUS_IN_USE = "GpusInUse"
    PROCESSES_HIDDEN = "HostProcessesHidden"
    DAEMON_RUNNING = "MpsDaemonStillRunning"
    GPU_NOT_RESTORED = "GpuNotRestored"
