"""Lets the launchers of several machines agree on what to run, and on how it ended."""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

from parity.errors import RunFailed, UsageError

_REFUSED = "refused: "


@dataclass(frozen=True)
class NodeOptions:
    """Several machines. Run the same command on each, with its own --node-rank."""

    nnodes: int = 1
    """How many machines take part."""
    node_rank: int = 0
    """This machine's number, from 0."""
    rdzv_endpoint: str | None = None
    """HOST:PORT on machine 0, where the machines meet."""

    def address(self) -> tuple[str, int]:
        with suppress(ValueError):
            parts = urlsplit(f"//{self.rdzv_endpoint}")
            if parts.hostname and parts.port:
                return parts.hostname, parts.port
        raise UsageError("several machines need --rdzv-endpoint HOST:PORT, with machine 0's address and a free port.")


class Peers:
    """The launchers of one run, or the ranks that torchrun started. Alone, it needs no network."""

    def __init__(self, store: Any = None, rank: int = 0, count: int = 1, host: str = "127.0.0.1") -> None:
        self.store, self.rank, self.count, self.host = store, rank, count, host
        self.leads = rank == 0
        self.on_loopback = host in ("localhost", "::1") or host.startswith("127.")
        self._exchanges = 0

    @classmethod
    @contextmanager
    def meet(cls, options: NodeOptions, timeout: float) -> Iterator["Peers"]:
        if not 0 <= options.node_rank < options.nnodes:
            raise UsageError(
                f"--node-rank {options.node_rank} does not fit --nnodes {options.nnodes}: it counts from 0."
            )
        if options.nnodes == 1:
            if options.rdzv_endpoint:
                raise UsageError("--rdzv-endpoint is for several machines: give --nnodes too.")
            yield cls()
            return
        host, port = options.address()
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")
        from torch.distributed import TCPStore

        peers, listener = cls(None, options.node_rank, options.nnodes, host), None
        try:
            if peers.leads and peers.on_loopback:
                family = socket.AF_INET6 if ":" in host else socket.AF_INET
                listener = socket.create_server((host, port), family=family).detach()
            limit = timedelta(seconds=timeout)
            peers.store = TCPStore(host, port, peers.count, peers.leads, limit, master_listen_fd=listener)
        except (RuntimeError, OSError) as error:
            reason = str(error).splitlines()[0]
            raise RunFailed(f"the {peers.count} machines did not meet at {options.rdzv_endpoint}: {reason}") from None
        try:
            if peers.store.add(f"node-{peers.rank}", 1) > 1 or int(peers.share(str(peers.count))) != peers.count:
                raise UsageError("every machine needs the same --nnodes and a --node-rank of its own.")
            yield peers
        finally:
            peers._leave()

    @classmethod
    @contextmanager
    def under_torchrun(cls, timeout: float) -> Iterator["Peers"]:
        from torch.distributed import PrefixStore, rendezvous

        store, rank, count = next(rendezvous("env://", timeout=timedelta(seconds=timeout)))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        yield cls(PrefixStore(f"parity-{attempt}", store), rank, count)

    def _leave(self) -> None:
        """Machine 0 serves the store, so it waits until the others have read their last answer."""
        with suppress(RuntimeError):
            self.store.add("left", 1)
            deadline = time.monotonic() + 5
            while self.leads and self.store.add("left", 0) < self.count and time.monotonic() < deadline:
                time.sleep(0.05)

    def gather(self, topic: str, value: str) -> list[str]:
        """Everyone's `value`, in rank order."""
        if self.count == 1:
            return [value]
        self._exchanges += 1
        try:
            self.store.set(f"{self._exchanges}/{self.rank}", value)
            return [self.store.get(f"{self._exchanges}/{rank}").decode() for rank in range(self.count)]
        except RuntimeError:
            raise RunFailed(
                f"another machine left, or did not answer within --timeout (waiting for: {topic})."
            ) from None

    def share(self, value: str) -> str:
        """The leader's `value`."""
        return self.gather("machine 0", value)[0]

    def free_port(self) -> int:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1" if self.on_loopback else "", 0))
            return int(self.share(str(probe.getsockname()[1])))

    def together(self, step: Callable[[], str]) -> list[str]:
        """Everyone's answer from `step`. If one is refused, all are."""
        try:
            answer = step()
        except UsageError as error:
            answer = f"{_REFUSED}{'' if self.leads else f'on peer {self.rank}: '}{error}"
        answers = self.gather("the plan", answer)
        if refusal := next((answer for answer in answers if answer.startswith(_REFUSED)), None):
            raise UsageError(refusal.removeprefix(_REFUSED))
        return answers
