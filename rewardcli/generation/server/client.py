"""Sends JSON to one server. It is the only code that sees the API key."""

import json
import os
import re
from typing import Any
from urllib.parse import urlsplit

from rewardcli.errors import ConfigurationError, ModelError, first_line

KEY_VARIABLE = "REWARDCLI_SERVER_KEY"
DEFAULT_TIMEOUT = 600.0

_CONNECT_SECONDS = 10.0
_MOST_REPLY_BYTES = 1 << 26
_API_PATH = re.compile(r"(/v1(/models|/(chat/)?completions)?|/completion|/generate)?/*$")


class ServerError(ModelError):
    """A server cannot be used, or has given a reply that cannot be trusted."""


class Refused(ServerError):
    """The server understood the request and will not serve it, so a retry would not help."""


class Failed(ServerError):
    """A request has failed in a way that may pass."""

    def __init__(self, message: str, *hints: str, status: int = 0, wait: float = 0) -> None:
        super().__init__(message, *hints)
        self.status = status
        """The HTTP status, or 0 if there was no reply."""
        self.wait = wait
        """The seconds that the server asked us to wait."""


class Unreachable(Failed):
    """The connection was refused or broken, as when the server has died."""


def base_url(url: str) -> str:
    """The root of a server's API. No message quotes a bad URL, since it may hold a secret."""
    if any(mark in url for mark in "@?#"):
        raise ConfigurationError(
            "A --server URL holds a user name, a password or a query.",
            f"Give the plain URL, and put the API key in the environment variable {KEY_VARIABLE}.",
        )
    try:
        parts = urlsplit(url.strip())
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or re.search(r"[\s,]", url.strip()):
        raise ConfigurationError(
            "A --server value is not an http or https URL.",
            "Give one such as http://localhost:8000. For several servers, repeat the flag.",
        )
    return f"{parts.scheme}://{parts.netloc.lower()}{_API_PATH.sub('', parts.path, count=1)}"


class Client:
    """It connects directly, whatever proxy the environment names, and follows no redirect."""

    def __init__(self, url: str, timeout: float = DEFAULT_TIMEOUT) -> None:
        import urllib3  # here, so that checking a URL stays quick

        self.url, self._timeout = base_url(url), timeout
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not re.fullmatch("[!-~]*", self._key):
            raise ConfigurationError(
                f"{KEY_VARIABLE} holds a space, a line break or a character outside ASCII.",
                "Set it to the key alone.",
            )
        self._connections = urllib3.PoolManager(maxsize=1024, retries=False)

    def get(self, path: str) -> Any:
        return self._request("GET", path, None, min(self._timeout, _CONNECT_SECONDS))

    def post(self, path: str, body: dict[str, Any]) -> Any:
        return self._request("POST", path, body, self._timeout)

    def quote(self, text: object) -> str:
        """Make a server's words fit for a message. Some repeat the key that they were sent."""
        words = str(text).replace(self._key, "[key]") if self._key else str(text)
        return " ".join(words.split())[:300]

    def _request(self, method: str, path: str, body: dict[str, Any] | None, seconds: float) -> Any:
        from urllib3 import Timeout, exceptions

        try:
            response = self._connections.request(
                method,
                self.url + path,
                json=body,
                headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
                timeout=Timeout(connect=min(seconds, _CONNECT_SECONDS), read=seconds),
                redirect=False,
                preload_content=False,
            )
            data = response.read(_MOST_REPLY_BYTES)
            if len(data) == _MOST_REPLY_BYTES:
                response.close()
                raise ServerError(f"The reply of {self.url}{path} is far too long.")
            response.read(1)  # this notices a reply that was cut short
            response.release_conn()
        except exceptions.ReadTimeoutError:
            raise Failed(
                f"{self.url} gave no reply in {seconds:g} seconds.",
                "If it is only slow, raise --server-timeout or lower --server-concurrency.",
            ) from None
        except exceptions.HTTPError as error:
            cause = error.__cause__ or error.args[-1]
            reason = self.quote(getattr(cause, "strerror", None) or first_line(cause))
            raise Unreachable(
                f"Cannot reach {self.url}: {reason}.", "Check that the server is running there."
            ) from None
        try:
            reply = json.loads(data)
        except (ValueError, RecursionError):
            reply = None
        if response.status != 200:
            said = self.quote(_error_text(reply) or response.reason)
            raise self._error(path, response.status, said, response.headers.get("Retry-After", ""))
        if reply is None:
            raise ServerError(
                f"The reply of {self.url}{path} is not JSON.",
                "Give the URL of a vLLM, SGLang or llama.cpp server.",
            )
        return reply

    def _error(self, path: str, status: int, said: str, retry_after: str) -> ServerError:
        message = f"{self.url}{path} answered {status}: {said}"
        if 300 <= status < 400:
            return ServerError(
                f"{self.url}{path} redirects elsewhere. Redirects are not followed, so that the "
                "key and the prompts go only where you send them.",
                "Give --server the final URL. It may only need https in place of http.",
            )
        if status in (401, 403):
            fix = "Check the key" if self._key else "Put the server's API key"
            return ServerError(message, f"{fix} in the environment variable {KEY_VARIABLE}.")
        if status in (408, 429) or (status >= 500 and status != 501):
            wait = float(retry_after) if retry_after.isdecimal() else 0
            return Failed(message, "The server's log may say more.", status=status, wait=wait)
        return Refused(message)


def _error_text(reply: Any) -> object:
    match reply:
        case {"error": {"message": text}} | {"error": text} | {"message": text} | {"detail": text}:
            return text
    return None
