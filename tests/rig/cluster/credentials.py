"""The keys, certificates and kubeconfigs of one throw-away cluster."""

import base64
import datetime
import ipaddress
import json

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM


def write_keys(folder, addresses):
    """Write ca.crt, server.crt and server.key for `addresses`, and accounts.key to sign tokens."""
    authority, server, accounts = (ec.generate_private_key(ec.SECP256R1()) for _ in range(3))
    names = [x509.IPAddress(ipaddress.ip_address(address)) for address in addresses]
    names += [x509.DNSName("localhost"), x509.DNSName("kubernetes.default.svc")]
    # Python 3.13 refuses a chain that lacks the key usage or the key identifiers.
    signs_certificates = x509.KeyUsage(True, False, False, False, False, True, False, False, False)
    ca = _certificate(
        "rig", authority, authority, x509.BasicConstraints(True, 0), signs_certificates
    )
    (folder / "ca.crt").write_bytes(ca)
    leaf = _certificate("kube-apiserver", server, authority, x509.SubjectAlternativeName(names))
    (folder / "server.crt").write_bytes(leaf)
    for name, key in (("server.key", server), ("accounts.key", accounts)):
        encoded = key.private_bytes(
            PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        )
        (folder / name).write_bytes(encoded)


def _certificate(subject, key, authority, *extensions):
    now = datetime.datetime.now(datetime.UTC)
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string("CN=rig"),
        subject_name=x509.Name.from_rfc4514_string(f"CN={subject}"),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - datetime.timedelta(days=1),
        not_valid_after=now + datetime.timedelta(days=30),
    )
    for extension in (
        *extensions,
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()),
    ):
        builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
    return builder.sign(authority, hashes.SHA256()).public_bytes(PEM)


def write_kubeconfig(path, url, ca_file, token):
    authority = base64.b64encode(ca_file.read_bytes()).decode()
    cluster = {"server": url, "certificate-authority-data": authority}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "rig", "cluster": cluster}],
        "users": [{"name": "rig", "user": {"token": token}}],
        "contexts": [{"name": "rig", "context": {"cluster": "rig", "user": "rig"}}],
        "current-context": "rig",
    }
    path.touch(mode=0o600)
    path.write_text(json.dumps(config, indent=2))
    return path
