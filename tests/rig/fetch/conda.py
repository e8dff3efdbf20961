"""Kubernetes's own programs, from conda-forge."""

import asyncio
import hashlib

from tests.rig.fetch.cache import cache_root, cached

KUBERNETES_RELEASES = {"1.33": "1.33.4", "1.34": "1.34.3"}
HELM_RELEASES = {3: "3.19.*", 4: "4.*"}


def install(*specs):
    """Return the prefix that holds the packages `specs`, such as "kubernetes-node==1.34.3"."""
    digest = hashlib.sha256(" ".join(specs).encode()).hexdigest()[:10]
    name = specs[0].replace("=", " ").split()[0]
    return cached(f"{name}-{digest}", lambda prefix: asyncio.run(_install(specs, prefix)))


async def _install(specs, prefix):
    import rattler  # Slow to import, and not needed once the cache is warm.

    downloads = cache_root() / "conda"
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=downloads / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)


def kubernetes_server(version):
    """The folder of kube-apiserver, kube-controller-manager and kube-scheduler for "1.34"."""
    return install(f"kubernetes-server=={KUBERNETES_RELEASES[version]}") / "bin"


def kubectl():
    return install(f"kubernetes-client=={KUBERNETES_RELEASES['1.34']}") / "bin/kubectl"


def helm(major=3):
    return install(f"kubernetes-helm {HELM_RELEASES[major]}") / "bin/helm"


def etcd():
    return install("etcd>=3.4.16") / "bin/etcd"
