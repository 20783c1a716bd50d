"""Who may connect: TLS, users and passwords."""

import base64
import ssl
from dataclasses import dataclass
from pathlib import Path

from .errors import refusal


@dataclass(frozen=True)
class Access:
    """What one connection can log in with."""

    passwords: dict[str, str]
    # The common name in the client's certificate.
    certified: str | None = None

    def authenticate(self, headers: dict[str, str], fields: dict[str, str]) -> None:
        user = headers.get("x-clickhouse-user") or fields.get("user")
        password = headers.get("x-clickhouse-key") or fields.get("password") or ""
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "basic":
            user, _, password = base64.b64decode(credentials).decode(errors="replace").partition(":")
        user = user or "default"
        if headers.get("x-clickhouse-ssl-certificate-auth") == "on":
            is_known = not password and user == self.certified
        else:
            is_known = self.passwords.get(user) == password
        if not is_known:
            reason = "Authentication failed: password is incorrect, or there is no user with such name"
            raise refusal(516, "AUTHENTICATION_FAILED", f"{user}: {reason}")


# Like a new server.
OPEN = Access({"default": ""})


def read_users(folder: Path) -> dict[str, str]:
    return dict(line.split(" ", 1) for line in (folder / "users").read_text().splitlines())


def tls_context(folder: Path) -> ssl.SSLContext:
    """A client certificate is checked if there is one, as with a server's `verificationMode` of `relaxed`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.crt", folder / "server.key")
    context.load_verify_locations(folder / "ca.crt")
    context.verify_mode = ssl.CERT_OPTIONAL
    return context


def common_name(client: ssl.SSLSocket) -> str | None:
    subject = (client.getpeercert() or {}).get("subject", ())
    return next((pair[1] for part in subject for pair in part if pair[0] == "commonName"), None)
