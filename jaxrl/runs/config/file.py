"""Reads a TOML, YAML or JSON file into flat settings, with the names that `--set` takes."""

import json
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from jaxrl.core.errors import InputError
from jaxrl.core.text import read_text
from jaxrl.core.values import read_literal, read_path
from jaxrl.runs.config.stored import OBJECT
from jaxrl.runs.storage.folder import RunFolder
from jaxrl.runs.storage.migrations import with_backend

SUFFIXES = (".toml", ".yaml", ".yml", ".json")
_MAX_DEPTH, _MAX_VALUES = 16, 10_000
_TOO_DEEP = f"it is nested over {_MAX_DEPTH} levels deep"
_TOO_MANY = f"it has over {_MAX_VALUES:,} values"
# Within the table `env`, these name the environment itself.
_ENV_ID = ("env.id", "env.name")


def read_config_file(path: str | Path) -> dict[str, Any]:
    """Flat settings: tables give dotted names, and dashes in names count as underscores.

    A run's folder stands for its `config.json`.
    """
    path = read_path(path)
    path = path / "config.json" if path.is_dir() else path
    parsers = dict(zip(SUFFIXES, (_parse_toml, _parse_yaml, _parse_yaml, _parse_json), strict=True))
    try:
        text = read_text(path, most_megabytes=1)
        if path.suffix.lower() not in parsers:
            raise ValueError("its name must end in .toml, .yaml, .yml or .json")
        content = parsers[path.suffix.lower()](text) if text.strip() else None
        if not isinstance(content, dict | None):
            example = (
                "gamma: 0.99, with a space" if "y" in path.suffix.lower() else '{"gamma": 0.99}'
            )
            raise ValueError(f"it must hold settings by name, such as {example}")
        _check_size(content)
        settings = _unique(_flatten(content or {}))
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from error
    except RecursionError:
        raise InputError(f"cannot read the config {path}: {_TOO_DEEP}") from None
    except ValueError as error:
        raise InputError(f"cannot read the config {path}: {error}") from error
    run = RunFolder(path.parent)
    is_of_a_run = path.name == run.config.name and run.manifest.exists()
    return with_backend(settings) if is_of_a_run else settings


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique, parse_float=read_literal)
    except json.JSONDecodeError as error:
        cause = f"{error.msg}{_at(text, error.lineno, error.colno)}"
        raise ValueError(f"{cause}; JSON has no comments, trailing commas or 1_000") from error


def _parse_toml(text: str) -> Any:
    # tomllib takes quadratic time over a dotted key.
    if any(line.partition("#")[0].count(".") > 16 * _MAX_DEPTH for line in text.split("\n")):
        raise ValueError(_TOO_DEEP)
    try:
        return tomllib.loads(text, parse_float=read_literal)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(
            f'{error}; in TOML, text such as "1M" needs quotes, a list needs brackets, '
            'and an environment with settings is named in [env], as id = "..."'
        ) from error


class _YamlLoader(yaml.BaseLoader):
    """A YAML loader that builds no objects, and reads 3e-4, 010 and `no` as YAML 1.2 does."""

    depth = values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth, self.values = self.depth + 1, self.values + 1
        if self.depth > _MAX_DEPTH or self.values > _MAX_VALUES:
            raise ValueError(_TOO_DEEP if self.depth > _MAX_DEPTH else _TOO_MANY)
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        if not re.fullmatch(
            r"tag:yaml.org,2002:(str|seq|map|int|float|bool|null|python/tuple)", node.tag
        ):
            raise ValueError(f"line {node.start_mark.line + 1} has the tag {node.tag}, not a value")
        return node

    def construct_scalar(self, node: Any) -> Any:
        return node.value if node.style else read_literal(node.value)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        if not all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
            raise ValueError(f"a name near line {node.start_mark.line + 1} is not plain text")
        return _unique((key.value, self.construct_object(value)) for key, value in node.value)


def _parse_yaml(text: str) -> Any:
    try:
        documents = [each for each in yaml.load_all(text, _YamlLoader) if each is not None]
    except yaml.MarkedYAMLError as error:
        place = _at(text, error.problem_mark.line + 1) if error.problem_mark else ""
        raise ValueError(f"{error.problem}{place}") from error
    except yaml.YAMLError as error:
        raise ValueError(str(error).partition("\n")[0]) from error
    if len(documents) > 1:
        raise ValueError("it holds several documents, parted by ---")
    return documents[0] if documents else None


def _at(text: str, line: int, column: int = 0) -> str:
    lines, start = text.split("\n"), max(column - 40, 0)
    return f" in line {line}: {lines[min(line, len(lines)) - 1][start : start + 60].strip()!r}"


def _check_size(content: Any) -> None:
    """Limits depth and size level by level, since a few YAML aliases can expand to billions."""
    level = [content]
    for _ in range(_MAX_DEPTH):
        groups = [each for each in level if isinstance(each, dict | list)]
        if sum(map(len, groups)) > _MAX_VALUES:
            raise ValueError(_TOO_MANY)
        level = [x for each in groups for x in (each.values() if isinstance(each, dict) else each)]
    if level:
        raise ValueError(_TOO_DEEP)


def _flatten(table: dict[str, Any], prefix: str = "") -> Iterable[tuple[str, Any]]:
    for key, value in table.items():
        name = prefix + key.strip().replace("-", "_")
        if value == {} and name != "env":
            raise ValueError(f"its table {name} is empty")
        if isinstance(value, dict) and OBJECT not in value:
            yield from _flatten(value, f"{name}.")
        else:
            yield "env" if name in _ENV_ID else name, value


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A dict that refuses conflicting duplicate keys, of which parsers silently keep the last."""
    table: dict[str, Any] = {}
    for name, value in pairs:
        if table.setdefault(name, value) is not value and not _is_same_scalar(table[name], value):
            raise ValueError(f"it sets {name} twice")
    return table


def _is_same_scalar(first: Any, second: Any) -> bool:
    return not isinstance(first, dict | list) and first == second
