from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from specserve.cli.common import plain_failures
from specserve.errors import ConfigError


def deploy(
    file: Annotated[str, Argument(help="YAML with `models`, or the name of a bundled example.")],
    host: Annotated[str | None, Option(help="Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, Option(help="Default: 8000.")] = None,
    address: Annotated[
        str | None, Option(envvar="RAY_ADDRESS", help="A Ray cluster to join, or auto. Default: start one on loopback.")
    ] = None,
    state: Annotated[Path | None, Option(help="Where rollouts are kept. Default: FILE.state.json.")] = None,
    record_traffic: Annotated[
        str | None, Option(metavar="DIR", help="Store a sample of users' prompts and replies in DIR/MODEL.")
    ] = None,
) -> None:
    """Serve models on replicas behind one OpenAI endpoint, with autoscaling and gated rollouts."""
    with plain_failures():
        if find_spec("ray") is None:
            raise ConfigError("specserve deploy needs Ray; install specserve with the extra [ray]")
        from specserve.deploy.admin import admin_routes
        from specserve.deploy.deploy_file import read_deploy_file
        from specserve.deploy.front import Front
        from specserve.deploy.state import StateFile
        from specserve.server.lifecycle import run_service

        given = {"host": host, "port": port, "record_traffic": record_traffic}
        flags = {name: value for name, value in given.items() if value is not None}
        entries, config = read_deploy_file(file, flags)
        front = Front(entries, config, StateFile((state or Path(f"{file}.state.json")).expanduser()), address)
        run_service(front, admin_routes(front))
