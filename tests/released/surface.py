"""The public names of this build, one fact on each line."""

import dataclasses
import enum
import inspect
import json
from types import SimpleNamespace

import typer

import specserve
from specserve.cli import app
from specserve.deploy.admin import admin_routes
from specserve.deploy.front import Front
from specserve.server.app import create_app
from specserve.server.settings import ServerConfig
from tests.gate.conftest import run
from tests.support.engines import Rig
from tests.support.local_service import local_service
from tests.support.quizzes import choice_rows, write_rows


def python_names():
    for name in specserve.__all__:
        value = getattr(specserve, name)
        yield name
        if not inspect.isclass(value):
            yield from _parameters(name, value)
            continue
        yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:] if base.__module__ == "builtins")
        if issubclass(value, enum.Enum):
            yield from (f"{name}.{member.name} = {member.value}" for member in value)
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
        for member_name, member in inspect.getmembers(
            value, lambda one: inspect.isfunction(one) or isinstance(one, property)
        ):
            if member_name == "__init__" or not member_name.startswith("_"):
                yield f"{name}.{member_name}"
                yield from _parameters(f"{name}.{member_name}", member) if inspect.isfunction(member) else ()


def _parameters(name, function):
    parameters = list(inspect.signature(function).parameters.values())
    named = [one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
    # As one line, so that a new parameter without a default changes it.
    yield f"{name} needs ({', '.join(one.name for one in named if one.default is one.empty)})"
    yield from (f"{name} takes any keyword" for one in parameters if one.kind is one.VAR_KEYWORD)
    for place, one in enumerate(named):
        default = "" if one.default is one.empty else f"={one.default!r}"
        yield f"{name} takes {one.name}{default}" + (f" at {place}" if one.kind is not one.KEYWORD_ONLY else "")


def flags(command=None, words="specserve"):
    command = command or typer.main.get_command(app)
    yield f"{words} needs ({', '.join(one.name for one in command.params if one.required)})"
    for one in command.params:
        if one.param_type_name == "option":
            value = "" if one.is_flag else " VALUE..." if one.multiple else " VALUE"
            yield from (f"{words} {flag}{value}" for flag in (*one.opts, *one.secondary_opts))
    for flag, kind in getattr(command, "flag_kinds", dict)().items():
        yield f"{words} {flag}" + {"switches": "", "values": " VALUE", "lists": " VALUE..."}[kind]
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(inner, f"{words} {name}")


def routes():
    front = _front()
    admin = admin_routes(front)
    yield from (f"{method} {route.path}" for route in admin.routes for method in route.methods)
    document = create_app(front, admin).openapi()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield f"{method.upper()} {path}"
            schema = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            yield from (f"{method.upper()} {path} takes {name}" for name in schema.get("properties", ()))


def metrics(model):
    with local_service(Rig(model)) as service:
        service.metrics[0].describe_engine(service.rig.engine.info)
        service.http.post("/v1/completions", json={"prompt": "a"})
        service.http.post("/v1/completions", json={})
        for family in (*service.collect(), *_front().collect()):
            yield f"{family.type} {family.name}"
            yield from (f"{sample.name} by {label}" for sample in family.samples for label in sample.labels)


def _front():
    entry = SimpleNamespace(name="chat", names=["chat"], adapter_names=[], recording_config=ServerConfig)
    return Front([entry], ServerConfig(), None, None)


def printed_json(base, variant, folder):
    quiz, prompts = write_rows(folder / "quiz.jsonl", choice_rows(base, 40)), folder / "prompts.txt"
    prompts.write_text("the fox\n")
    (gate := folder / "gate.yaml").write_text(f"{{tasks: [{quiz}], guard-prompts: 4, long-document-tokens: 64}}")
    commands = {
        "eval": [variant, "--baseline", base, "--gate", gate, "--record", folder, "--no-cache"],
        "compare": [
            base,
            variant,
            "--gate",
            gate,
            "--prompts",
            prompts,
            "--rounds",
            1,
            "--no-cache",
            "-o",
            folder / "a.html",
        ],
        "bench": [base, "--prompts", prompts, "--max-tokens", 8, "--spec-model", base, "--spec-tokens", 2],
    }
    for name, arguments in commands.items():
        yield from keys_of(json.loads(run(name, *arguments, "--json").stdout), f"{name} --json: ")


def keys_of(value, path):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from keys_of(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from keys_of(inner, f"{path}[]")


def public_names(release, folder):
    """With the checkpoints of `release`, and `folder` for files on the way."""
    base, variant = (release / "checkpoints" / name for name in ("base", "awq"))
    return {*python_names(), *flags(), *routes(), *metrics(base), *printed_json(base, variant, folder)}
