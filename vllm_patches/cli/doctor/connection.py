"""HTTP to one address. Credentials go to that address alone, and into no message."""

import base64
import contextlib
import http.client
import ipaddress
import json
import os
import re
import ssl
import urllib.error
import urllib.request
from collections.abc import Mapping
from typing import Any
from urllib.parse import SplitResult, unquote, urljoin, urlsplit

from vllm_patches.cli.doctor.report import Problem

GET_TIMEOUT_SECONDS = 10
# A request may wait in a busy server's queue.
POST_TIMEOUT_SECONDS = 300
_LARGEST_BODY = 64 * 2**20
_API_PATH = re.compile(r"(/v1(/models|/completions|/chat/completions|/responses)?)?/*$")
GIVE_VLLMS_ADDRESS = "Give the address of `vllm serve` itself, not that of a gateway or another service."


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *unused: object, **also_unused: object) -> None:
        """urllib would pass the Authorization header on to the new address."""


class Connection:
    def __init__(self, url: str, api_key: str | None) -> None:
        """Raises a ValueError that repeats neither argument."""
        parts = _split(url)
        self.url = _without_credentials(parts)
        # What the command line gives, a login in the URL included, wins over the environment.
        key_source = "--api-key"
        if api_key is None and parts.username is None:
            key_source, api_key = "VLLM_API_KEY", os.environ.get("VLLM_API_KEY")
        self._secrets = [api_key, parts.password, unquote(parts.password or "") or parts.username]
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            if not (api_key.isascii() and api_key.isprintable()):
                raise ValueError(f"{key_source} has a line break or another character that HTTP cannot carry")
            self._headers["Authorization"] = f"Bearer {api_key}"
        elif parts.username is not None:
            login = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
            self._headers["Authorization"] = f"Basic {login}"
            self._secrets.append(login)
        # A proxy named in the environment would take "localhost" to mean itself.
        proxies = urllib.request.ProxyHandler({} if _is_loopback(parts.hostname or "") else None)
        self._opener = urllib.request.build_opener(_NoRedirects, proxies)

    def get(self, path: str) -> str:
        return self._send(path, None, {}, GET_TIMEOUT_SECONDS)

    def get_json(self, path: str) -> Any:
        return self._parse(path, self.get(path))

    def post_json(self, path: str, body: Mapping[str, object], headers: Mapping[str, str]) -> Any:
        return self._parse(path, self._send(path, json.dumps(body).encode(), headers, POST_TIMEOUT_SECONDS))

    def send_json(self, method: str, path: str, headers: Mapping[str, str] | None = None) -> Any:
        """A call without a body that the engine answers, and so may have to wait for."""
        return self._parse(path, self._send(path, None, headers or {}, POST_TIMEOUT_SECONDS, method))

    def quote(self, said: object) -> str:
        """Something that the server said, fit to print: one short line, with no credentials."""
        text = str(said)
        for secret in sorted(filter(None, self._secrets), key=len, reverse=True):
            # A key as short as "x" is hidden only where it stands alone, or no word would be left whole.
            pattern = re.escape(secret) if len(secret) >= 8 else rf"(?<!\w){re.escape(secret)}(?!\w)"
            text = re.sub(pattern, "***", text)
        text = " ".join("".join(c if c.isprintable() else " " for c in text[:2000]).split())
        return text if len(text) <= 240 else f"{text[:240]}..."

    def _send(
        self,
        path: str,
        body: bytes | None,
        headers: Mapping[str, str],
        timeout: float,
        method: str | None = None,
    ) -> str:
        request = urllib.request.Request(self.url + path, body, {**self._headers, **headers}, method=method)
        try:
            with self._opener.open(request, timeout=timeout) as response:
                return response.read(_LARGEST_BODY).decode(errors="replace")
        except urllib.error.HTTPError as error:
            with error:
                raise self._refused(path, error) from None
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            raise self._unanswered(path, cause, timeout) from None

    def _parse(self, path: str, text: str) -> Any:
        try:
            return json.loads(text)
        except ValueError:
            raise Problem(f"This is not vLLM: {path} did not answer with JSON.", GIVE_VLLMS_ADDRESS) from None

    def _refused(self, path: str, error: urllib.error.HTTPError) -> Problem:
        status = error.code
        if 300 <= status < 400:
            target = "another address"
            with contextlib.suppress(ValueError):
                target = _without_credentials(_split(urljoin(self.url + path, error.headers["Location"])))
            cause = f"{path} redirects to {self.quote(target)}, and no redirect is followed."
            return Problem(cause, "If that is your server, give it as --url.", status)
        if status in (401, 403):
            sent = "Authorization" in self._headers
            cause = "The server refused the key" if sent else "The server wants a key"
            remedy = "Pass --api-key, or set VLLM_API_KEY, with the key that the server was started with."
            return Problem(f"{cause} (HTTP {status} from {path}).", remedy, status)
        said = str(error.reason)
        with contextlib.suppress(OSError, http.client.HTTPException, ValueError, LookupError, TypeError):
            said = json.loads(error.read(_LARGEST_BODY))["error"]["message"]
        if status == 429:
            remedy = "Run doctor again when the server is less busy."
        elif status >= 500:
            remedy = "Read the server's log. If it is still starting, wait and run doctor again."
        else:
            remedy = f"{GIVE_VLLMS_ADDRESS} Its model must be one that generates text."
        return Problem(f"{path} answered HTTP {status}: {self.quote(said)}", remedy, status)

    def _unanswered(self, path: str, cause: object, timeout: float) -> Problem:
        if isinstance(cause, ConnectionRefusedError):
            remedy = (
                "Check the host and port. `vllm serve` answers once it logs that its startup is complete."
            )
            return Problem(f"Nothing listens at {self.url}.", remedy)
        if isinstance(cause, TimeoutError):
            remedy = (
                "Check the address and any firewall, and that the server is neither stuck nor overloaded."
            )
            return Problem(f"{path} gave no answer in {timeout} seconds.", remedy)
        if isinstance(cause, ssl.SSLError):
            remedy = "Use http:// if the server has no TLS. For a private certificate, set SSL_CERT_FILE."
            return Problem(f"TLS failed: {self.quote(cause)}", remedy)
        remedy = "Check the host, the port and http:// or https://. If they are right, read the server's log."
        return Problem(f"{path} gave no HTTP answer: {self.quote(cause)}", remedy)


def _split(url: str) -> SplitResult:
    url = url.strip()
    with contextlib.suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        # An "@" past the host is the end of a password that holds "/", "?" or "#", and would be printed.
        whole_login = "@" not in parts.path + parts.query + parts.fragment
        plain = re.fullmatch(r"[!-~]+", _without_credentials(parts))
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and whole_login and plain:
            return parts
    raise ValueError("--url must look like http://HOST:PORT, with any special characters percent-encoded")


def _without_credentials(parts: SplitResult) -> str:
    """The server's root. A query can hold a token too, so it is left out."""
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{_API_PATH.sub('', parts.path, count=1)}"


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
