"""Running the driver's programs on this image's own loader and libc."""

import os
from pathlib import Path
from uuid import uuid4

from dra_driver.driver_root.files import DriverFile, DriverFiles


def link_privately(files: DriverFiles, folder: Path) -> dict[str, str]:
    """Link NVIDIA's files into `folder`, and return the PATH and LD_LIBRARY_PATH that find them.

    The root's own folders will not do: Talos keeps a glibc among the libraries, which cannot work
    with our loader. Calling this again brings the links up to date.
    """
    folder = folder.absolute()
    _open_to_all(folder)
    _link(files.programs, folder / "bin")
    _link(files.libraries, folder / "lib")
    return {"PATH": str(folder / "bin"), "LD_LIBRARY_PATH": str(folder / "lib")}


def _open_to_all(folder: Path) -> None:
    # An MPS server runs under its client's UID.
    if not folder.parent.exists():
        _open_to_all(folder.parent)
    folder.mkdir(exist_ok=True)
    folder.chmod(0o755)


def _link(files: tuple[DriverFile, ...], folder: Path) -> None:
    _open_to_all(folder)
    for file in files:
        # A program that is starting from this folder must never find a name missing.
        temporary = folder / f".{uuid4().hex}"
        temporary.symlink_to(file.local_path)
        temporary.replace(folder / file.name)
    for stale in set(os.listdir(folder)) - {file.name for file in files}:
        if not stale.startswith("."):
            (folder / stale).unlink(missing_ok=True)
