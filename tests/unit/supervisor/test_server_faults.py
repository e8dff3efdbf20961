"""A server that stops serving. With no GPU none gets that far, so a wrapper gives its state."""

import os
import shutil
import signal

import pytest

LIMITS = ("--thread-percentage", "50")


class Server:
    """A process that the real daemon starts, reaps and logs as its server."""

    def __init__(self, node):
        self._node, self._state = node, node.folder / "state"
        self._questions, cat = node.folder / "questions", shutil.which("cat")
        self._questions.touch()
        self.say("ACTIVE", os.getpid())
        node.use_server_that_never_finishes_starting()
        node.replace(
            "nvidia-cuda-mps-control",
            f"""[ $# = 0 ] || exec {node.real_control} "$@"
            commands=$({cat})
            case $commands in
                get_server_status*) {cat} {self._state}; echo >> {self._questions}; exit;;
            esac
            echo "$commands" | {node.real_control}""",
        )

    def say(self, *lines):
        draft = self._state.with_suffix(".new")
        draft.write_text("".join(f"{line}\n" for line in (*lines, "50.0")))
        draft.replace(self._state)

    def start(self):
        """Returns once the supervisor has asked about it."""
        asked = self.questions()
        self.pid = self._node.start_server()
        self._node.wait_until(lambda: self.questions() > asked)

    def questions(self):
        return len(self._questions.read_text())


@pytest.fixture
def server(node):
    return Server(node)


def test_a_faulted_server_is_ended_and_the_daemon_is_back_with_its_limits(node, server):
    node.serve(*LIMITS)
    server.start()

    server.say("FAULT", os.getpid())

    node.wait_for_restarts(1)
    assert node.status().problem.reason == "MpsServerFaulted"
    assert "fatal GPU fault" in node.status().problem.message
    assert not node.is_running(server.pid)
    assert node.control.thread_percentage() == 50


def test_a_server_that_is_killed_under_its_clients_is_reported(node, server):
    node.serve(*LIMITS)
    server.start()

    os.kill(server.pid, signal.SIGKILL)

    node.wait_for_restarts(1)
    assert node.status().problem.reason == "MpsServerFaulted"
    assert "died while it had clients" in node.status().problem.message


def test_the_end_of_a_server_whose_clients_have_exited_is_no_fault(node, server):
    client = node.spawn(["sleep", "600"])
    server.say("ACTIVE", client.pid)
    node.serve(*LIMITS)
    server.start()
    client.kill()
    client.wait()

    os.kill(server.pid, signal.SIGKILL)

    # Restoring a limit takes the supervisor one round of its checks.
    for rounds in (1, 2, 3):
        node.control.send("set_default_active_thread_percentage 100")
        node.wait_until(lambda rounds=rounds: node.log().count("they are restored") >= rounds)
    assert (node.status().restarts, node.status().problem) == (0, None)


def test_the_real_daemon_gives_a_servers_state_in_one_session(node):
    node.use_server_that_never_finishes_starting()
    node.serve()

    assert node.control.server_state(node.start_server()) == ("INITIALIZING", [])
