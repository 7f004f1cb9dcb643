"""The certificates of a secured server."""

import datetime
import ipaddress
import os
import socket
import ssl
import tempfile
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from rankwise._settings import UsageError

from ..config import require_files

_SERVER_FILES = ("ca.crt", "server.crt", "server.key")
_LIFETIME = datetime.timedelta(days=5 * 365)


def credentials(directory: str, host: str) -> dict[str, str]:
    """Returns BuildGrid's settings for TLS with client certificates, making them if need be."""
    if not (os.path.exists(directory) and os.listdir(directory)):
        _create(Path(directory).resolve(), host)
    # BuildGrid would take a missing authority to mean that clients need no certificate.
    require_files(directory, _SERVER_FILES, "supply it, or name a new directory")
    authority, certificate, key = (os.path.join(directory, name) for name in _SERVER_FILES)
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_verify_locations(authority)
        context.load_cert_chain(certificate, key, password="")
    except ssl.SSLError as error:
        raise UsageError(
            f"--tls: {directory} must hold PEM certificates and server.crt's own key: {error}"
        ) from None
    return {"tls-client-certs": authority, "tls-server-cert": certificate, "tls-server-key": key}


def public_name(host: str) -> str:
    """The name by which other machines reach a server that listens on `host`."""
    return socket.gethostname() if host in ("0.0.0.0", "[::]") else host


def _create(directory: Path, host: str) -> None:
    keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("ca", "server", "client")}
    names = {public_name(host).strip("[]"), socket.gethostname(), "localhost", "127.0.0.1", "::1"}
    usage = x509.ExtendedKeyUsageOID
    extensions: dict[str, list[Any]] = {
        "ca": [],
        "server": [
            x509.ExtendedKeyUsage([usage.SERVER_AUTH]),
            x509.SubjectAlternativeName([_alternative_name(name) for name in sorted(names)]),
        ],
        "client": [x509.ExtendedKeyUsage([usage.CLIENT_AUTH])],
    }
    directory.parent.mkdir(parents=True, exist_ok=True)
    partial = Path(tempfile.mkdtemp(prefix=f"{directory.name}.", dir=directory.parent))
    now = datetime.datetime.now(datetime.timezone.utc)
    for name, key in keys.items():
        builder = x509.CertificateBuilder(
            issuer_name=_subject("ca"),
            subject_name=_subject(name),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - datetime.timedelta(days=1),
            not_valid_after=now + _LIFETIME,
        ).add_extension(x509.BasicConstraints(ca=name == "ca", path_length=None), critical=True)
        for extension in extensions[name]:
            builder = builder.add_extension(extension, critical=False)
        certificate = builder.sign(keys["ca"], hashes.SHA256())
        pem = serialization.Encoding.PEM
        (partial / f"{name}.crt").write_bytes(certificate.public_bytes(pem))
        (partial / f"{name}.key").touch(0o600)
        # Bazel reads only PKCS #8.
        (partial / f"{name}.key").write_bytes(
            key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )
    partial.rename(directory)


def _subject(name: str) -> Any:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"rankwise pool {name}")])


def _alternative_name(name: str) -> Any:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)
