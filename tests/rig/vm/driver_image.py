"""Build the project's Dockerfile with buildah, which needs no daemon and no container runtime."""

import fcntl
import os
import ssl
from functools import cache
from pathlib import Path

from tests.rig.fetch.cache import CHECKOUT, cached
from tests.rig.vm import debian, oci
from tests.rig.vm.host import fingerprint, run

REPOSITORY = "localhost/gpu-dra-driver"
PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_STAGES = ("dependencies", "build-tools")


@cache
def base_image():
    def build(folder):
        oci.pack_layer(debian.python_root(), folder / "layer.tar")

    layer = oci.read_layer(cached(f"vm-base-image-{debian.SUITE}", build) / "layer.tar")
    return oci.Image("localhost/base:latest", (layer,), {"Env": [PATH]})


def dependencies_image():
    """The Dockerfile's stage that holds everything but our own code."""
    return oci.read_pushed_image("localhost/dependencies:latest", _builder() / "dependencies")


def build_driver_image(tag, destination):
    builder = _builder()
    # The stages are given ready-made, as buildah's own layer cache copies the whole tree at each
    # step with this storage driver.
    stages = [f"--build-context={name}=container-image://localhost/{name}" for name in _STAGES]
    with open(builder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _build(builder, *stages, "--tag", REPOSITORY)
        _push(builder, REPOSITORY, destination)
        _buildah(builder, "rmi", REPOSITORY)
    return oci.read_pushed_image(f"{REPOSITORY}:{tag}", destination)


def _builder():
    """A buildah storage that has the stages which a change to our code leaves alone."""
    base = base_image()

    def build(folder):
        archive = folder / "base.tar"
        oci.write_archive(archive, [base])
        image_id = _buildah(folder, "pull", "--quiet", f"oci-archive:{archive}").strip()
        _buildah(folder, "tag", image_id, base.name)
        archive.unlink()
        for stage in _STAGES:
            _build(folder, "--target", stage, "--tag", stage)
        _push(folder, "dependencies", folder / "dependencies")

    contents = [
        (CHECKOUT / name).read_bytes() for name in ("Dockerfile", "requirements/runtime.txt")
    ]
    return cached(f"vm-builder-{fingerprint(base.layers[0].digest, *contents)}", build)


def _build(builder, *arguments):
    # pip must trust what this machine trusts, and use its index.
    certificates = Path(ssl.get_default_verify_paths().cafile).resolve()
    options = [f"--volume={certificates}:/etc/ssl/certs/ca-certificates.crt:ro"]
    if index := os.environ.get("PIP_INDEX_URL"):
        options.append(f"--build-arg=PIP_INDEX_URL={index}")
    options += ["--isolation=chroot", "--pull-never"]
    options.append("--build-arg=BASE_IMAGE=localhost/base:latest")
    _buildah(builder, "build", *options, *arguments, CHECKOUT)


def _push(builder, image, destination):
    _buildah(builder, "push", "--disable-compression", image, f"dir:{destination}")


def _buildah(builder, *arguments):
    storage = [f"--root={builder / 'storage'}", f"--runroot={builder / 'run'}"]
    return run("buildah", "--storage-driver=vfs", *storage, *arguments)
