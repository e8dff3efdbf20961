"""Container images as plain values, and the OCI archives that buildah and containerd read."""

import hashlib
import io
import json
import tarfile
from dataclasses import dataclass, replace
from pathlib import Path

MEDIA_TYPE = "application/vnd.oci.image"


@dataclass(frozen=True)
class Layer:
    """An uncompressed tar file, so its digest is also its diff ID."""

    path: Path
    digest: str


@dataclass(frozen=True)
class Image:
    name: str
    layers: tuple[Layer, ...]
    settings: dict  # the configuration's `config`: Env, Cmd and the like

    def named(self, name):
        return replace(self, name=name)


def pack_layer(folder, path):
    with tarfile.open(path, "w") as archive:
        for entry in sorted(folder.iterdir()):
            archive.add(entry, entry.name)
    return read_layer(path)


def read_layer(path):
    with open(path, "rb") as file:
        return Layer(path, f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}")


def read_pushed_image(name, folder):
    """The image that `buildah push` wrote to `dir:folder`."""

    def blob(descriptor):
        return folder / descriptor["digest"].removeprefix("sha256:")

    manifest = json.loads((folder / "manifest.json").read_text())
    layers = tuple(Layer(blob(layer), layer["digest"]) for layer in manifest["layers"])
    return Image(name, layers, json.loads(blob(manifest["config"]).read_text())["config"])


def write_archive(path, images, *, without=()):
    """Write `images`, leaving out the layers `without`, which the reader has already."""
    present = {layer.digest for layer in without}
    with tarfile.open(path, "w", dereference=True) as archive:

        def add(name, document):
            content = json.dumps(document).encode()
            digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
            if digest not in present:
                present.add(digest)
                entry = tarfile.TarInfo(name or _blob_name(digest))
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
            return {"digest": digest, "size": len(content)}

        manifests = []
        for image in images:
            for layer in image.layers:
                if layer.digest not in present:
                    present.add(layer.digest)
                    archive.add(layer.path, _blob_name(layer.digest))
            manifest = _manifest(image, add(None, _configuration(image)))
            names = {"io.containerd.image.name": image.name}
            manifests.append(
                {"mediaType": manifest["mediaType"], "annotations": names, **add(None, manifest)}
            )
        add("index.json", {"schemaVersion": 2, "manifests": manifests})
        add("oci-layout", {"imageLayoutVersion": "1.0.0"})


def _blob_name(digest):
    return f"blobs/{digest.replace(':', '/')}"


def _configuration(image):
    return {
        "architecture": "amd64",
        "os": "linux",
        "config": image.settings,
        "rootfs": {"type": "layers", "diff_ids": [layer.digest for layer in image.layers]},
        "history": [{"created": "1970-01-01T00:00:00Z"} for _ in image.layers],
    }


def _manifest(image, configuration):
    return {
        "schemaVersion": 2,
        "mediaType": f"{MEDIA_TYPE}.manifest.v1+json",
        "config": {"mediaType": f"{MEDIA_TYPE}.config.v1+json", **configuration},
        "layers": [
            {
                "mediaType": f"{MEDIA_TYPE}.layer.v1.tar",
                "digest": layer.digest,
                "size": layer.path.stat().st_size,
            }
            for layer in image.layers
        ],
    }
