"""Ray's settings. It reads them from the environment, some as it is imported."""

import logging
import os
import secrets
from importlib.util import find_spec
from pathlib import Path

from nexamux.errors import NexaMuxError

log = logging.getLogger(__name__)

_CREDENTIAL = "cluster-token"
_INLINE_BYTES = 64 << 20

_SAFE = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Or Ray swaps a loopback address for the one that leads to a public DNS server, and listens everywhere.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Or it hides the GPUs from an actor that reserves none.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    # Or a call that comes after the shutdown starts or joins some other cluster.
    "RAY_ENABLE_AUTO_CONNECT": "0",
    # Or it takes SIGTERM and SIGBUS, which we survive.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
}
# Together these take a third off the CPU time of a call.
_QUICK = {
    "task_events_report_interval_ms": 0,
    "enable_core_worker_task_event_to_gcs": 0,
    "enable_ray_task_event_recorder": 0,
    "enable_ray_event": 0,
    "enable_timeline": 0,
    "event_stats": 0,
    "enable_metrics_collection": 0,
    "enable_open_telemetry": 0,
    "emit_main_service_metrics": 0,
    "io_context_event_loop_lag_collection_interval_ms": -1,
    "lineage_pinning_enabled": 0,
    "num_server_call_thread": 1,
    "core_worker_num_server_call_thread": 1,
    # Messages travel in the call itself, and never through the object store.
    "max_direct_call_object_size": _INLINE_BYTES,
    "task_rpc_inlined_bytes_limit": _INLINE_BYTES,
    # A node runs one actor for each daemon, within a budget, so there is nothing to balance or to kill.
    "enable_worker_prestart": 0,
    "prestart_worker_first_driver": 0,
    "memory_monitor_refresh_ms": 0,
    "raylet_report_resources_period_milliseconds": 1000,
    "gcs_pull_resource_loads_period_milliseconds": 10000,
}
_FOREIGN = ("RAY_ADDRESS", "RAY_REDIS_ADDRESS", "RAY_GCS_SERVER_PORT")  # would lead to some other cluster


def set_up_ray(token: str) -> None:
    """For this process and its children, before Ray is imported."""
    for name in _FOREIGN:
        os.environ.pop(name, None)
    os.environ.update(_SAFE, RAY_AUTH_TOKEN=token)
    for name, value in _QUICK.items():
        os.environ.setdefault(f"RAY_{name}", str(value))


def require_ray() -> None:
    if not find_spec("ray"):
        raise NexaMuxError('A cluster needs Ray. In NexaMux\'s folder, run: pip install ".[cluster]"')


def new_token() -> str:
    return secrets.token_hex(32)


def token_path() -> Path:
    if named := os.environ.get("RAY_AUTH_TOKEN_PATH"):
        return Path(named).expanduser()
    credentials = os.environ.get("CREDENTIALS_DIRECTORY")  # from systemd's LoadCredential=
    if credentials and Path(credentials, _CREDENTIAL).exists():
        return Path(credentials, _CREDENTIAL)
    return Path.home() / ".ray/auth_token"


def shared_token(create: bool = False) -> str:
    """From where Ray's own tools keep it."""
    token, source = os.environ.get("RAY_AUTH_TOKEN", "").strip(), "RAY_AUTH_TOKEN"
    if not token:
        source = str(path := token_path())
        if not path.exists():
            if not create:
                raise NexaMuxError(f"The cluster's token is missing; copy the head's to {path}.")
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.touch(0o600, exist_ok=False)
            path.write_text(new_token())
            log.info("The cluster's token is in %s. Copy it to the same place on each machine.", path)
        token = path.read_text("utf-8-sig", "replace").strip()
    if not (token and token.isascii() and token.isprintable()):
        raise NexaMuxError(f"{source} should hold the cluster's token, on one line of plain ASCII.")
    return token
