"""Starts cache servers on loopback, and a relay that makes one seem far away."""

import asyncio
import json
import multiprocessing
import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from ctypes import c_int64
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from measure import FORGE, REPOSITORY, Command

HOST = "127.0.0.1"


@dataclass
class Server:
    url: str
    port: int
    process: int


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def wait_for(port: int, path: str | None = None) -> None:
    for _ in range(600):
        with suppress(OSError):
            (
                urllib.request.urlopen(f"http://{HOST}:{port}{path}")
                if path
                else socket.create_connection((HOST, port))
            ).close()
            return
        time.sleep(0.1)
    raise TimeoutError(f"nothing answers on port {port}")


@cache
def peer(name: str) -> Path:
    return Path(subprocess.check_output([REPOSITORY / "scripts/peers"], text=True).strip()) / name


@contextmanager
def running(command: Command, port: int, variables: Mapping[str, str] = {}) -> Iterator[Server]:
    with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(port)
            yield Server(f"grpc://{HOST}:{port}", port, process.pid)
        finally:
            process.kill()


@contextmanager
def forge(folder: Path) -> Iterator[Server]:
    port = free_port()
    with running([FORGE, "cache", "serve", "--dir", folder, "--listen", f"{HOST}:{port}"], port) as server:
        yield server


@contextmanager
def registry(folder: Path) -> Iterator[str]:
    """Gives the host and port of a container registry."""
    address = f"{HOST}:{(port := free_port())}"
    settings = {"version": "0.1", "storage": {"filesystem": {"rootdirectory": str(folder)}}, "http": {"addr": address}}
    folder.mkdir(parents=True)
    (folder / "settings.yml").write_text(json.dumps(settings))
    with running(["docker-registry", "serve", folder / "settings.yml"], port, {"PATH": os.environ["PATH"]}):
        yield address


@contextmanager
def buildbox(folder: Path) -> Iterator[Server]:
    port = free_port()
    folder.mkdir(parents=True)
    with running([peer("buildbox-casd"), "--bind", f"{HOST}:{port}", folder], port) as server:
        yield server


@contextmanager
def minio(folder: Path) -> Iterator[Server]:
    port, user, key = free_port(), "tester", "a-key-for-this-check"
    (folder / "data/bucket").mkdir(parents=True)
    variables = {
        "HOME": str(folder),
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_ROOT_USER": user,
        "MINIO_ROOT_PASSWORD": key,
    }
    os.environ.update(
        AWS_ENDPOINT_URL_S3=f"http://{HOST}:{port}",
        AWS_ACCESS_KEY_ID=user,
        AWS_SECRET_ACCESS_KEY=key,
        AWS_SESSION_TOKEN="",
    )
    with running([peer("minio"), "server", "--address", f"{HOST}:{port}", folder / "data"], port, variables) as server:
        wait_for(port, "/minio/health/cluster")
        yield Server("s3://bucket/forge", port, server.process)


async def relay(port: int, server: int, one_way: float, sent: c_int64) -> None:
    async def pass_on(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, count: c_int64) -> None:
        loop = asyncio.get_running_loop()
        with suppress(OSError):
            while data := await reader.read(1 << 20):
                count.value += len(data)
                loop.call_later(one_way, writer.write, data)
        loop.call_later(one_way, writer.close)

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection(HOST, server)
        await asyncio.gather(pass_on(reader, far_writer, sent), pass_on(far_reader, writer, c_int64()))

    await (await asyncio.start_server(connect, HOST, port)).serve_forever()


@contextmanager
def counted(url: str, round_trip: float = 0) -> Iterator[tuple[str, Callable[[], int]]]:
    """The address of a relay, and how many bytes its clients have sent."""
    port, sent = free_port(), multiprocessing.RawValue(c_int64)
    process = multiprocessing.get_context("fork").Process(
        target=lambda: asyncio.run(relay(port, int(url.rsplit(":", 1)[1]), round_trip / 2, sent))
    )
    process.start()
    try:
        wait_for(port)
        yield f"grpc://{HOST}:{port}", lambda: sent.value
    finally:
        process.kill()
