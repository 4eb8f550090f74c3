"""Reads the options of `vllm serve` from vLLM's source, without importing it."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

COMPUTED = object()  # stands for a default that is not a literal
# Fields that vLLM fills in itself, and one that it has only in order to refuse it.
_INTERNAL = re.compile(r"init=False|SkipValidation|^tensor_parallel_size")


class Option(NamedTuple):
    flags: list[str]
    annotation: str
    default: Any

    @property
    def flag(self) -> str:
        return next(flag for flag in self.flags if flag.startswith("--"))

    @property
    def is_switch(self) -> bool:
        types = self.annotation.split(" | ")
        return types == ["store_true"] or ("bool" in types and "str" not in types)


def read_options(package: Path) -> list[Option]:
    """`package` is the folder that holds vLLM's `engine/` and `config/`."""
    engine, front = package / "engine/arg_utils.py", package / "entrypoints/common/cli_args.py"
    classes = _classes(front, *package.glob("config/*.py"))
    options = [option for path in (engine, front) for option in _added(ast.parse(path.read_text()), classes)]
    for name in ("BaseFrontendArgs", "FrontendArgs"):
        options += [_option([f"--{key.replace('_', '-')}"], field) for key, field in fields(classes[name]).items()]
    return list({option.flag: option for option in options}.values())


def config_keys(package: Path) -> dict[str, list[str]]:
    """For the JSON options in which we refuse an unknown key, the keys that a user may set."""
    classes, keys = _classes(*package.glob("config/*.py")), {}
    for name in ("speculative-config", "structured-outputs-config", "reasoning-config", "logging-config"):
        stated = fields(classes[name.title().replace("-", "")])
        keys[name] = [key for key, field in stated.items() if not _INTERNAL.search(ast.unparse(field))]
    return keys


def _classes(*paths: Path) -> dict[str, ast.ClassDef]:
    nodes = (node for path in paths for node in ast.parse(path.read_text()).body)
    return {node.name: node for node in nodes if isinstance(node, ast.ClassDef)}


def fields(config_class: ast.ClassDef) -> dict[str, ast.AnnAssign]:
    return {node.target.id: node for node in config_class.body if isinstance(node, ast.AnnAssign)}


def _added(tree: ast.Module, classes: dict[str, ast.ClassDef]) -> Iterator[Option]:
    """Most calls of `add_argument` take their keywords from a field of a config class: `**model_kwargs["dtype"]`."""
    class_of = dict(re.findall(r"(\w+) = get_kwargs\((\w+)\)$", ast.unparse(tree), re.MULTILINE))
    for call in ast.walk(tree):
        if not (isinstance(call, ast.Call) and ast.unparse(call.func).endswith(".add_argument")):
            continue
        flags = [word.value for word in call.args if isinstance(word, ast.Constant) and word.value.startswith("-")]
        if not flags:
            continue
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        if origin := re.search(r"(\w+_kwargs)\['(\w+)'\]", ast.unparse(keywords.get(None, ast.Pass()))):
            yield _option(flags, fields(classes[class_of[origin[1]]])[origin[2]])
        else:
            action = ast.unparse(keywords.get("action", ast.Pass()))
            switches = {"'store_true'": "store_true", "argparse.BooleanOptionalAction": "bool"}
            annotation = switches.get(action) or ast.unparse(keywords.get("type", ast.Name("str")))
            yield Option(flags, annotation, _literal(keywords.get("default")))


def _option(flags: list[str], field: ast.AnnAssign) -> Option:
    default = field.value
    if isinstance(default, ast.Call):
        default = next((keyword.value for keyword in default.keywords if keyword.arg == "default"), default)
    return Option(flags, ast.unparse(field.annotation), _literal(default))


def _literal(node: ast.expr | None) -> Any:
    try:
        return None if node is None else ast.literal_eval(node)
    except ValueError:
        return COMPUTED
