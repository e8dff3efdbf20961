from dra_driver.problems import Reason


class TakeoverReason(Reason):
    STILL_SERVING = "NvidiaDriverServing"
    CHECKPOINT_DAMAGED = "NvidiaCheckpointDamaged"
    DAEMON_OUT_OF_REACH = "NvidiaDaemonOutOfReach"
