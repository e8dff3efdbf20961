"""Download packages from the machine's own apt mirror, installing nothing and needing no root."""

import platform
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

# Read after the machine's configuration, so that its proxies and keys hold but its hooks do not.
CONFIGURATION = """\
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear APT::Default-Release;
#clear APT::Architectures;
#clear Acquire::IndexTargets::deb::DEP-11;
#clear Acquire::IndexTargets::deb::CNF;
Dir::Etc::SourceList "{folder}/sources.list";
Dir::Etc::SourceParts "{folder}/empty";
Dir::Etc::Preferences "{folder}/empty/preferences";
Dir::Etc::PreferencesParts "{folder}/empty";
Dir::State "{folder}/state";
Dir::State::status "{folder}/status";
Dir::Cache "{folder}/cache";
Dir::Cache::pkgcache "pkgcache.bin";
APT::Architectures {{ "{architecture}"; }};
APT::Sandbox::User "root";
APT::Update::Error-Mode "any";
Acquire::Languages "none";
Acquire::Retries "3";
"""


class AptError(Exception):
    pass


def distribution():
    """`debian` or `ubuntu`, also on a derivative, and the release's code name."""
    release = platform.freedesktop_os_release()
    family = [release["ID"], *release.get("ID_LIKE", "").split()]
    if "ubuntu" in family:
        return "ubuntu", release.get("UBUNTU_CODENAME") or release["VERSION_CODENAME"]
    if "debian" in family:
        return "debian", release.get("DEBIAN_CODENAME") or release["VERSION_CODENAME"]
    raise AptError(f"the rig needs Debian or Ubuntu, and this is {release['PRETTY_NAME']}")


@cache
def mirror():
    """The address of the distribution's main archive, as the machine's apt sources give it."""
    _, codename = distribution()
    fields = "$(REPO_URI) $(RELEASE) $(COMPONENT)"
    targets = _run("apt-get", "indextargets", "--no-release-info", "--format", fields)
    for target in targets.splitlines():
        address, *rest = target.split()
        if rest in ([codename, "main"], ["stable", "main"]):
            return address.rstrip("/")
    raise AptError(f"no apt source of this machine has the component main of {codename}")


class PrivateApt:
    """An apt whose sources, lists and downloads all lie in one folder."""

    def __init__(self, folder, suites, components):
        self._folder = folder
        for name in ("empty", "state/lists/partial", "cache/archives/partial"):
            (folder / name).mkdir(parents=True)
        (folder / "status").touch()
        architecture = _run("dpkg", "--print-architecture").strip()
        (folder / "apt.conf").write_text(
            CONFIGURATION.format(folder=folder, architecture=architecture)
        )
        keyring = Path(f"/usr/share/keyrings/{distribution()[0]}-archive-keyring.gpg")
        options = f"[signed-by={keyring}] " if keyring.exists() else ""
        (folder / "sources.list").write_text(
            "".join(f"deb {options}{mirror()} {suite} {' '.join(components)}\n" for suite in suites)
        )
        self._apt("apt-get", "update")

    def describe(self, *patterns):
        """The control fields of the newest version of each package that matches."""
        records = self._apt("apt-cache", "show", "--no-all-versions", *patterns).split("\n\n")
        return [
            dict(line.split(": ", 1) for line in record.splitlines() if ": " in line)
            for record in records
            if record.strip()
        ]

    def unpack(self, packages, destination):
        """Download these packages, without what they depend on, and unpack them."""
        downloads = Path(tempfile.mkdtemp(dir=self._folder))
        self._apt("apt-get", "download", *packages, cwd=downloads)
        destination.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda deb: _run("dpkg", "-x", deb, destination), downloads.iterdir()))

    def _apt(self, program, *arguments, cwd=None):
        return _run(program, "-q", "-c", self._folder / "apt.conf", *arguments, cwd=cwd)


@contextmanager
def private_apt(suites, components):
    """A PrivateApt on these suites of the machine's mirror, removed afterwards."""
    with tempfile.TemporaryDirectory(prefix="gpu-dra-apt-") as folder:
        yield PrivateApt(Path(folder), suites, components)


def _run(*command, cwd=None):
    if not shutil.which(command[0]):
        raise AptError(f"the rig needs {command[0]}, which Debian and Ubuntu have")
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    if result.returncode:
        raise AptError(f"{' '.join(map(str, command))} failed:\n{result.stderr.strip()}")
    return result.stdout
