"""HTTP to one address. Credentials go to that address alone, and into no message."""

import base64
import contextlib
import ipaddress
import json
import os
import re
import ssl
import urllib.request
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import SplitResult, unquote, urljoin, urlsplit

import httpx

from vllm_patches.problem import GIVE_VLLMS_ADDRESS, Problem

GET_TIMEOUT_SECONDS = 10
# A request may wait in a busy server's queue.
CALL_TIMEOUT_SECONDS = 300
_LARGEST_BODY = 512 * 2**20
_API_PATH = re.compile(r"(/v1(/models|/completions|/chat/completions|/responses)?)?/*$")


class Connection:
    def __init__(self, url: str, api_key: str | None, variables: Sequence[str] = ("VLLM_API_KEY",)) -> None:
        """Raises a ValueError that repeats neither argument. `variables` may hold the key, in this order."""
        parts = _split(url)
        self.url = _without_credentials(parts)
        # What the command line gives, a login in the URL included, wins over the environment.
        key_source = "--api-key"
        if api_key is None and parts.username is None:
            key_source = next(filter(os.environ.get, variables), variables[-1])
            api_key = os.environ.get(key_source)
        # HTTP drops a header's last spaces, and httpx would refuse them in a message that repeats the key.
        api_key = api_key and api_key.rstrip(" ")
        self._secrets = [api_key, parts.password, unquote(parts.password or "") or parts.username]
        # Nothing is decompressed, so the limit on a body bounds the memory that it takes.
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if api_key:
            if not (api_key.isascii() and api_key.isprintable()):
                raise ValueError(f"{key_source} has a line break or another character that HTTP cannot carry")
            headers["Authorization"] = f"Bearer {api_key}"
        elif parts.username is not None:
            login = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
            headers["Authorization"] = f"Basic {login}"
            self._secrets.append(login)
        self._client = _client(parts, headers)

    def get(self, path: str) -> str:
        return self._send("GET", path, GET_TIMEOUT_SECONDS)

    def get_json(self, path: str) -> Any:
        return _parse(path, self.get(path))

    def call(
        self,
        method: str,
        path: str,
        body: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Any:
        """The JSON from a route that the engine answers, and so may have to wait for."""
        content = None if body is None else json.dumps(body)
        return _parse(path, self._send(method, path, CALL_TIMEOUT_SECONDS, content=content, headers=headers))

    def quote(self, said: object) -> str:
        """Something that the server said, fit to print: one short line, with no credentials."""
        text = str(said)
        for secret in sorted(filter(None, self._secrets), key=len, reverse=True):
            # A key as short as "x" is hidden only where it stands alone, or no word would be left whole.
            pattern = re.escape(secret) if len(secret) >= 8 else rf"(?<!\w){re.escape(secret)}(?!\w)"
            text = re.sub(pattern, "***", text)
        text = " ".join("".join(c if c.isprintable() else " " for c in text[:2000]).split())
        return text if len(text) <= 240 else f"{text[:240]}..."

    def _send(self, method: str, path: str, timeout: float, **request: Any) -> str:
        try:
            with self._client.stream(method, self.url + path, timeout=timeout, **request) as response:
                if not response.is_success:
                    raise self._refused(path, response)
                return _read(response)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise self._unanswered(path, error, timeout) from None

    def _refused(self, path: str, response: httpx.Response) -> Problem:
        status = response.status_code
        if response.is_redirect:
            target = "another address"
            with contextlib.suppress(KeyError, ValueError):
                target = _without_credentials(_split(urljoin(self.url + path, response.headers["Location"])))
            cause = f"{path} redirects to {self.quote(target)}, and no redirect is followed."
            return Problem(cause, "If that is your server, give it as --url.", status)
        if status in (401, 403):
            sent = "Authorization" in self._client.headers
            cause = "The server refused the key" if sent else "The server wants a key"
            remedy = "Pass --api-key, or set VLLM_API_KEY, with the key that the server was started with."
            return Problem(f"{cause} (HTTP {status} from {path}).", remedy, status)
        said = response.reason_phrase
        with contextlib.suppress(httpx.HTTPError, ValueError, LookupError, TypeError):
            said = json.loads(_read(response))["error"]["message"]
        if status == 429:
            remedy = "Try again when the server is less busy."
        elif status >= 500:
            remedy = "Read the server's log. If it is still starting, wait and try again."
        else:
            remedy = f"{GIVE_VLLMS_ADDRESS} Its model must be one that generates text."
        return Problem(f"{path} answered HTTP {status}: {self.quote(said)}", remedy, status)

    def _unanswered(self, path: str, error: Exception, timeout: float) -> Problem:
        # httpx has one exception for every failure to connect. The socket's own is further down the chain.
        cause: BaseException = error
        while not isinstance(cause, OSError) and (earlier := cause.__cause__ or cause.__context__):
            cause = earlier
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


def _client(parts: SplitResult, headers: Mapping[str, str]) -> httpx.Client:
    try:
        return httpx.Client(
            headers=headers,
            follow_redirects=False,
            # The system's certificates, or SSL_CERT_FILE's, in place of httpx's own bundle.
            verify=ssl.create_default_context(),
            proxy=_proxy_for(parts),
            trust_env=False,
            # No socket outlives its request, so there is nothing to close.
            limits=httpx.Limits(max_keepalive_connections=0),
        )
    except (ValueError, ImportError, httpx.InvalidURL):
        # httpx's message may repeat the proxy's login.
        raise ValueError(f"{parts.scheme}_proxy must look like http://HOST:PORT") from None


def _proxy_for(parts: SplitResult) -> str | None:
    """httpx's own search fails on settings that are meant for other hosts, such as a SOCKS `all_proxy`."""
    proxy = urllib.request.getproxies().get(parts.scheme)
    # A proxy would take "localhost" to mean itself.
    if not proxy or _is_loopback(parts.hostname or "") or urllib.request.proxy_bypass(_host_and_port(parts)):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _read(response: httpx.Response) -> str:
    body = bytearray()
    for chunk in response.iter_raw():
        body += chunk
        if len(body) >= _LARGEST_BODY:
            break
    return body.decode(errors="replace")


def _parse(path: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise Problem(f"This is not vLLM: {path} did not answer with JSON.", GIVE_VLLMS_ADDRESS) from None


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
    return f"{parts.scheme}://{_host_and_port(parts)}{_API_PATH.sub('', parts.path, count=1)}"


def _host_and_port(parts: SplitResult) -> str:
    return parts.netloc.rpartition("@")[2]


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
