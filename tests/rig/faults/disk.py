"""A file system under one of a node's folders, small enough to fill for real."""

import contextlib
import errno
import itertools


class Disk:
    def __init__(self, folder):
        self._ballast = folder / "ballast"

    @contextlib.contextmanager
    def full(self):
        """Out of blocks and of inodes, as on ext4 a new folder needs a block too."""
        self._ballast.mkdir()
        try:
            for number in itertools.count():
                with _no_space_is_fine():
                    (self._ballast / str(number)).write_bytes(bytes(1 << 16))
                if not (self._ballast / str(number)).exists():
                    break
            yield
        finally:
            for file in self._ballast.iterdir():
                file.unlink()
            self._ballast.rmdir()


@contextlib.contextmanager
def _no_space_is_fine():
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise


@contextlib.contextmanager
def small_disk(bench, folder):
    """Restarts the plugin with an empty tmpfs at `folder`. A reboot drops it at the end."""
    machine = bench.node.machine
    bench.kill()
    machine.mount_tmpfs(machine.on_disk(folder), "size=1m,nr_inodes=200")
    try:
        bench.start()
        yield Disk(machine.path(folder))
    finally:
        bench.reboot()
