"""`gpu-dra-mps-daemon`: the command of an MPS Deployment, and of its probes."""

import argparse
import os
import re
import sys
from functools import partial


def main(arguments: list[str] | None = None) -> int:
    parser = _make_parser()
    options = parser.parse_args(arguments)
    # Each command imports only what it needs, for the sake of the probes.
    if options.command == "run":
        return _run(parser, options)
    from dra_driver.supervisor.probe import probe

    failure = probe(options.pipe_directory, options.status_directory, live=options.live)
    if failure:
        print(failure, file=sys.stderr)
    return 1 if failure else 0


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    from pathlib import Path

    from dra_driver.supervisor import log
    from dra_driver.supervisor.daemon.limits import Limits
    from dra_driver.supervisor.daemon.process import DaemonPlan
    from dra_driver.supervisor.daemon.programs import search_and_link
    from dra_driver.supervisor.device_nodes import make_missing_nodes
    from dra_driver.supervisor.loop import supervise
    from dra_driver.supervisor.marks import PRIVATE_FOLDER

    memory_mib = dict(options.memory_limit)
    indices = range(len(options.device))
    if unknown := sorted(memory_mib.keys() - indices):
        # The daemon would take such a limit, read it back, and never apply it.
        parser.error(f"--memory-limit names device {unknown[0]}, but the last is {indices[-1]}")
    status_directory = Path(options.status_directory).absolute()
    plan = DaemonPlan(
        pipe_directory=Path(options.pipe_directory).absolute(),
        private_directory=status_directory / PRIVATE_FOLDER,
        devices=tuple(options.device),
        limits=Limits(options.thread_percentage, tuple(memory_mib.get(i) for i in indices)),
        multi_user=options.multi_user,
    )
    root = Path(options.driver_root).absolute()
    find = partial(search_and_link, options.host_driver_root, root, plan.private_directory)
    log.turn_on()
    os.umask(0o022)  # servers run as any UID
    make_missing_nodes(dict(options.device_node))
    return supervise(find, plan, status_directory)


def _make_parser() -> argparse.ArgumentParser:
    # To find the terminal's width, argparse would load shutil and three compression libraries.
    formatter = partial(argparse.HelpFormatter, width=100)
    parser = argparse.ArgumentParser(
        prog="gpu-dra-mps-daemon",
        description="Runs NVIDIA's MPS control daemon for a claim.",
        formatter_class=formatter,
    )
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run", help="start the daemon, and keep it within its limits", formatter_class=formatter
    )
    probe = commands.add_parser(
        "probe", help="exit 0 if the daemon is ready and answers", formatter_class=formatter
    )
    for command in (run, probe):
        option = command.add_argument
        option("--pipe-directory", required=True, metavar="DIR", help="shared with the clients")
        option("--status-directory", required=True, metavar="DIR", help="shared with the plugin")
    probe.add_argument("--live", action="store_true", help="also pass during a restart")
    option = run.add_argument
    option("--driver-root", required=True, metavar="DIR", help="where this process sees the driver")
    option("--host-driver-root", required=True, metavar="PATH", help="that folder on the node")
    option("--device", required=True, action="append", type=_device, metavar="UUID")
    option("--thread-percentage", type=_percentage, default=100, metavar="N", help="1 to 100")
    option(
        "--memory-limit",
        action="append",
        type=_memory_limit,
        default=[],
        metavar="INDEX=MIB",
        help="for each client process; INDEX counts the devices from 0",
    )
    option(
        "--device-node",
        action="append",
        type=_device_node,
        default=[],
        metavar="PATH=MAJOR:MINOR",
        help="a character device that the servers need; made if it is missing",
    )
    option("--multi-user", action="store_true", help="one server for all UIDs, if the driver can")
    return parser


def _device(text: str) -> str:
    if not re.fullmatch(r"(GPU|MIG)-[0-9A-Za-z/-]+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not the UUID of a GPU or a MIG device")
    return text


def _device_node(text: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"(/dev(?:/\w[\w.-]*)+)=([0-9]{1,4}):([0-9]{1,7})", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form /dev/nvidia-uvm=510:0")
    return match[1], os.makedev(int(match[2]), int(match[3]))


def _percentage(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]?|100", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 100")
    return int(text)


def _memory_limit(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]{1,3})=([1-9][0-9]{0,11})", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not INDEX=MIB, such as 0=10240")
    return int(match[1]), int(match[2])


if __name__ == "__main__":
    sys.exit(main())
