"""Shares requests among servers that run one model, and rides out their failures."""

import math
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from rewardcli.generation.server.client import (
    DEFAULT_TIMEOUT,
    Client,
    Failed,
    ServerError,
    Unreachable,
    base_url,
)
from rewardcli.generation.server.protocols import Protocol, identify
from rewardcli.progress import Progress, silent

T = TypeVar("T")
R = TypeVar("R")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 15.0
_POLL_SECONDS = 0.05


@dataclass
class _Server:
    client: Client
    most: int
    allowed: float
    """How many requests it gets at once. Overload halves this, and replies slowly raise it."""
    is_down: bool = False
    """If so, it gets one request at a time, and must first show that it runs the same model."""
    failures: int = 0
    failed_at: float = -math.inf
    paused_until: float = 0.0

    def room(self, busy: int) -> float:
        """The share of its allowance that is free."""
        if time.monotonic() < self.paused_until:
            return 0
        return 1 - busy / (1 if self.is_down else int(self.allowed))

    def note_reply(self) -> None:
        self.is_down, self.failures = False, 0
        self.allowed = min(self.most, self.allowed + 1 / self.allowed)

    def note_failure(self, error: Failed, sent_at: float) -> None:
        self.is_down |= error.status in (0, 502, 503)  # 0 is no reply, or none in time
        if sent_at < self.failed_at:  # requests that were in flight together count once
            return
        if not isinstance(error, Unreachable):
            self.allowed = max(1, self.allowed / 2)
        self.failed_at = time.monotonic()
        self.paused_until = self.failed_at + _pause(self.failures, error)
        self.failures += 1


class Pool:
    def __init__(
        self,
        urls: Sequence[str],
        *,
        concurrency: int | None = None,
        timeout: float | None = None,
        progress: Progress = silent,
    ) -> None:
        """Ask each server what it runs. One that cannot be reached may still join in later."""
        self._timeout, self._progress = timeout or DEFAULT_TIMEOUT, progress
        clients = [Client(url, self._timeout) for url in dict.fromkeys(map(base_url, urls))]
        found: dict[Client, Protocol] = {}
        failures: list[Failed] = []
        for client in clients:
            try:
                found[client] = self._identify_once_loaded(client)
            except Failed as error:
                failures.append(error)
        if not found:
            raise failures[0]
        self.protocol = min(found.values(), key=lambda protocol: protocol.longest or math.inf)
        for client, protocol in found.items():
            self._check_same(client, protocol)
        self.reachable = list(found)
        self.warnings = [f"{error.message} It is used once it answers." for error in failures]
        self.warnings += self.protocol.warnings
        self._servers = []
        for client in clients:
            most = concurrency or found.get(client, self.protocol).concurrency
            self._servers.append(_Server(client, most, most, is_down=client not in found))
        self.concurrency = sum(server.most for server in self._servers)

    def map(self, work: Callable[[Client, T], R], tasks: Sequence[T]) -> Iterator[tuple[int, R]]:
        """Yield each task's index and result as it finishes. Failed tasks are tried again.

        It gives up once there have been only failures for as long as the time-out.
        """
        waiting, busy = deque(range(len(tasks))), [0] * len(self._servers)
        outcomes: SimpleQueue[tuple[int, int, float, Any]] = SimpleQueue()
        failing_since = math.inf

        def attempt(index: int, place: int, was_down: bool) -> None:
            client, sent_at = self._servers[place].client, time.monotonic()
            try:
                if was_down:
                    self._check_same(client, identify(client))
                outcomes.put((index, place, sent_at, work(client, tasks[index])))
            except Exception as error:
                outcomes.put((index, place, sent_at, error))

        while waiting or any(busy):
            while waiting:
                rooms = [server.room(n) for server, n in zip(self._servers, busy, strict=True)]
                if max(rooms) <= 0:
                    break
                place = rooms.index(max(rooms))
                busy[place] += 1
                arguments = waiting.popleft(), place, self._servers[place].is_down
                # A daemon, so that Ctrl-C does not wait for the server's reply.
                threading.Thread(target=attempt, args=arguments, daemon=True).start()
            try:
                index, place, sent_at, outcome = outcomes.get(timeout=_POLL_SECONDS)
            except Empty:
                continue
            busy[place] -= 1
            if isinstance(outcome, Failed):
                self._servers[place].note_failure(outcome, sent_at)
                waiting.append(index)  # last, so that one bad request cannot starve the others
                failing_since = min(failing_since, time.monotonic())
                self._wait_or_give_up(outcome, failing_since, is_idle=not any(busy))
            elif isinstance(outcome, Exception):
                raise outcome
            else:
                self._servers[place].note_reply()
                failing_since = math.inf
                yield index, outcome

    def _wait_or_give_up(self, error: Failed, failing_since: float, is_idle: bool) -> None:
        if time.monotonic() - failing_since >= self._timeout:
            raise ServerError(
                f"No request has succeeded for {self._timeout:g} seconds. {error.message}",
                *error.hints,
            )
        if is_idle:
            self._progress(f"{error.message} Trying again", 0, 0)

    def _identify_once_loaded(self, client: Client) -> Protocol:
        """A server that answers, but says that it is busy or still loading, is waited for."""
        started, failures = time.monotonic(), 0
        while True:
            try:
                return identify(client)
            except Failed as error:
                if error.status not in (429, 503):
                    raise
                self._wait_or_give_up(error, started, is_idle=True)
                time.sleep(_pause(failures, error))
                failures += 1

    def _check_same(self, client: Client, other: Protocol) -> None:
        if other.identity != self.protocol.identity:
            raise ServerError(
                f"{client.url} runs {other}, but this run uses {self.protocol}.",
                "Every --server must run the same model, under the same name, for the whole run.",
            )


def _pause(failures: int, error: Failed) -> float:
    """It doubles with each failure. The jitter keeps several runs from retrying in step."""
    usual = _FIRST_PAUSE * 2.0 ** min(failures, 16) * random.uniform(1, 1.5)
    return max(min(usual, _LONGEST_PAUSE), min(error.wait, 4 * _LONGEST_PAUSE))
