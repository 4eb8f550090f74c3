"""All that touches Ray: the cluster, a Serve application for each variant, its replicas and its scaling policy."""

import contextlib
import logging
import os
import select
import socket
import subprocess
import threading
from collections.abc import Iterator
from typing import Any

import ray
from ray import serve

from specserve.deploy.replica_listener import Address, Hello, dial
from specserve.errors import ConfigError
from specserve.process.children import command

_OBJECT_STORE_BYTES = 100 << 20  # nothing of ours passes through it


class Replica:
    """Lives exactly as long as its engine and its line, so that Serve replaces it when either ends."""

    def __init__(self, address: Address, pool: str, environment: dict[str, str]) -> None:
        self._line = dial(address, Hello(pool, ray.get_runtime_context().get_node_id()))
        descriptor = self._line.connection.fileno()
        inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}  # Ray sets 1
        self._engine = subprocess.Popen(
            command("specserve.deploy.replica_process", descriptor),
            pass_fds=[descriptor],
            stdin=subprocess.PIPE,
            env=inherited | environment,
        )
        threading.Thread(target=self._watch, args=[descriptor], daemon=True).start()

    def _watch(self, descriptor: int) -> None:
        hang_ups = select.poll()
        hang_ups.register(descriptor, select.POLLRDHUP)
        while self._engine.poll() is None and not hang_ups.poll(100):
            pass
        self._engine.kill()
        os._exit(1)


class FollowTheFront:
    """Serve's autoscaling policy. The front sees every queue and cache, so it decides."""

    def __init__(self, address: list[Any], pool: str) -> None:
        self._address, self._pool = Address(*address), pool
        self._wanted: int | None = None
        self._listener: threading.Thread | None = None

    def __call__(self, context: Any) -> tuple[int, dict[str, Any]]:
        if self._listener is None or not self._listener.is_alive():
            self._listener = threading.Thread(target=self._listen, daemon=True)
            self._listener.start()
        return context.target_num_replicas if self._wanted is None else self._wanted, {}

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            line = dial(self._address, Hello(self._pool))
            while True:
                self._wanted = line.connection.recv()
        self._wanted = 0  # without a front, replicas could only fail
        threading.Event().wait(5)


@contextlib.contextmanager
def _without_cloud_probes() -> Iterator[socket.socket]:
    """Even with its usage statistics off, Ray asks the clouds' metadata addresses where it is.

    So its processes get, as their proxy for plain HTTP, a port of ours that accepts nothing.
    """
    nowhere, before = socket.socket(), {name: os.environ.get(name) for name in ("http_proxy", "no_proxy")}
    nowhere.bind(("127.0.0.1", 0))
    os.environ.update(http_proxy=f"http://127.0.0.1:{nowhere.getsockname()[1]}", no_proxy="127.0.0.1,localhost")
    try:
        yield nowhere
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


class Cluster:
    """Its methods block, and belong to one thread: Ray's processes end with the thread that started them."""

    def __init__(self, address: str | None) -> None:
        self._is_ours, self._applications = address is None, set[str]()
        self._environment: dict[str, str] = {}
        quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        try:
            if address is None:
                self._environment = {
                    name: os.environ.get(name, os.environ.get(name.upper(), "")) for name in ("http_proxy", "no_proxy")
                }
                with _without_cloud_probes() as self._nowhere:
                    ray.init("local", include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES, **quiet)
            else:
                ray.init(address, **quiet)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise ConfigError(
                f"cannot {f'join the Ray cluster at {address}' if address else 'start Ray'}: {error}"
            ) from error
        serve.start(proxy_location="Disabled")
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        self.host: str = ray.util.get_node_ip_address()
        self.has_gpus = bool(ray.cluster_resources().get("GPU"))

    def run(self, pool: str, address: Address, most: int, cpus: float, gpus: float) -> None:
        policy = {"policy_function": f"{__name__}:FollowTheFront", "policy_kwargs": {"address": address, "pool": pool}}
        deployment = serve.deployment(
            Replica,
            ray_actor_options={"num_cpus": cpus, "num_gpus": gpus},
            autoscaling_config={
                **{"min_replicas": 0, "initial_replicas": 1, "max_replicas": most, "policy": policy},
                **{"upscale_delay_s": 0, "downscale_delay_s": 0},
            },
            health_check_period_s=1,
            graceful_shutdown_wait_loop_s=0.1,
        )
        self._applications.add(pool)
        target = serve.RunTarget(deployment.bind(address, pool, self._environment), pool, route_prefix=None)
        serve.run_many([target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)

    def delete(self, pool: str) -> None:
        self._applications.discard(pool)
        serve.delete(pool, _blocking=False)

    def close(self) -> None:
        for pool in () if self._is_ours else list(self._applications):
            self.delete(pool)
        ray.shutdown()
