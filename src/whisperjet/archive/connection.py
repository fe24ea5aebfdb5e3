"""Starting or joining Ray without its reaching for anything else."""

import os
import secrets
import site
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from whisperjet.cores import usable_cores
from whisperjet.errors import MissingExtraError, OptionError, WhisperjetError

LOOPBACK = ("localhost", "127.0.0.1", "::1")
CONNECT_SECONDS = 5
_HOMES = ("HOME", "USERPROFILE")
_QUIET: dict[str, Any] = {"logging_level": "critical", "log_to_driver": False}


class ClusterError(WhisperjetError):
    """A Ray cluster can't be reached, or can't do the job."""


def checked_address(address: str) -> str:
    """With `auto` replaced by what RAY_ADDRESS names. Ray itself would keep trying a closed port for minutes."""
    if not (find_spec("ray") and find_spec("pyarrow")):
        raise MissingExtraError("running on Ray", "ray")
    if address == "auto" and not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        address = os.environ.get("RAY_ADDRESS") or address
    if address not in ("local", "auto"):
        try:
            socket.create_connection(_host_and_port(address), CONNECT_SECONDS).close()
        except OSError as error:
            raise ClusterError(f"can't reach a Ray cluster at {address}: {error.strerror or error}") from None
    return address


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Only `auto` uses a connection that this process has already, or looks for a cluster."""
    settings: dict[str, str | None] = {"RAY_USAGE_STATS_ENABLED": "0"}
    # Below this level, every job is told of an error about its actors' arguments, which Ray Data keeps alive.
    settings["RAY_BACKEND_LOG_LEVEL"] = os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")
    if address != "auto":
        settings["RAY_ADDRESS"] = None
    if address != "local":
        settings |= {"RAY_py_gcs_connect_timeout_s": str(CONNECT_SECONDS), "RAY_gcs_server_port_wait_time_s": "1"}
    with ExitStack() as stack:
        stack.enter_context(_environment(settings))
        if address == "local" or (address != "auto" and _host_and_port(address)[0] in LOOPBACK):
            stack.enter_context(on_loopback())
        import ray

        if not ray.is_initialized():
            try:
                with _muted():
                    stack.enter_context(_embedded() if address == "local" else ray.init(address, **_QUIET))
            except Exception as error:  # Ray has no one error for this.
                cause = (str(error).strip() or type(error).__name__).splitlines()[0]
                raise ClusterError(f"can't use Ray at {address}: {cause}") from error
        elif address != "auto":
            raise ClusterError('this process is already connected to Ray: pass ray="auto" to use that cluster')
        yield


@contextmanager
def on_loopback() -> Iterator[None]:
    """Otherwise Ray swaps 127.0.0.1 for the address that leads to a public DNS server, and listens there."""
    from ray._private import ray_constants

    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False  # It is read on import.
    try:
        with _environment({ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}):
            yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


def head_environment(home: Path) -> dict[str, str]:
    """For starting a head node that reports nothing and asks nobody.

    Even with reporting off, Ray asks the metadata addresses of three clouds where it is running, unless it finds a
    cluster configuration in the home folder. So it gets a home of its own.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        **dict.fromkeys(_HOMES, str(home)),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_TOKEN": secrets.token_hex(),  # Ray would keep one in that home, where no worker looks.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # It would still report that reporting is off.
        "RAY_enable_metrics_collection": "0",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }


@contextmanager
def _embedded() -> Iterator[None]:
    import ray
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    forget_token = AuthenticationTokenLoader.instance().reset_cache
    real_home = dict.fromkeys(_HOMES, str(Path.home()))  # Workers need their caches, and their keys to object stores.
    with ExitStack() as stack:
        head = head_environment(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.enter_context(_environment({"RAY_AUTH_TOKEN": head["RAY_AUTH_TOKEN"]}))
        forget_token()
        stack.callback(forget_token)
        stack.callback(ray.shutdown)
        with _environment(head):
            ray.init(
                "local",
                num_cpus=usable_cores(),
                resources={"TPU": 0},  # Finding one would lead Ray to a metadata address too.
                object_store_memory=256 << 20,  # Only names and outcomes pass through it.
                include_dashboard=False,
                runtime_env={"env_vars": real_home},
                **_QUIET,
            )
        yield


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise OptionError(f"a Ray address is local, auto, or the head node's HOST:PORT, not {address!r}")


@contextmanager
def _muted() -> Iterator[None]:
    """Ray's native code announces its log level on standard error, whatever that level is."""
    with open(os.devnull, "wb") as nowhere, open(os.dup(2), "wb") as stderr:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)


@contextmanager
def _environment(values: dict[str, Any]) -> Iterator[None]:
    """None unsets a variable."""

    def apply(values: dict[str, Any]) -> None:
        for name, value in values.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in values}
    apply(values)
    try:
        yield
    finally:
        apply(before)
