"""A real llama-server on loopback."""

import os
import socket
import subprocess
import time

import pytest
from helpers import free_port
from llama_cpp import program

# Exact arithmetic, so that its greedy samples can equal ours.
_EXACT = ["--threads", "1", "--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"]


class LlamaServer:
    def __init__(self, gguf, *flags):
        if not (found := program("llama-server")):
            if os.environ.get("LLAMA_CPP_BIN"):
                pytest.fail("LLAMA_CPP_BIN is set, but holds no llama-server")
            pytest.skip("llama-server is not installed; .ci/run installs it")
        self._port, self._log = free_port(), gguf.with_suffix(".log")
        self.url = f"http://127.0.0.1:{self._port}"
        where = ["--host", "127.0.0.1", "--port", self._port, "--cache-ram", 0]
        self._command = [*map(str, [found, "--model", gguf, *where, *_EXACT, *flags])]

    def start(self):
        """Returns once it listens. It may still be loading the model."""
        with self._log.open("w") as log:
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log)
        for _ in range(3000):
            assert self._process.poll() is None, self._log.read_text()
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self._port)) == 0:
                    return self
            time.sleep(0.02)
        self.kill()
        raise TimeoutError(self._log.read_text())

    def kill(self, *error):
        self._process.kill()
        self._process.wait()

    __enter__, __exit__ = start, kill
