"""Frozen pytrees of settings, each of them static or traced, with help and a range."""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar, dataclass_transform

import jax

from jaxrl.core.errors import InputError
from jaxrl.core.peer_names import unknown_setting
from jaxrl.core.values import ANY_NUMBER, Range, read_value


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Schedule:
    """A function of the environment steps, in place of a traced setting's number.

    Attributes:
        function: `None` in a run that was opened without it, which can act but not learn.
        given_name: What a run's config has in its place.
    """

    function: Callable[[Any], Any] | None
    given_name: str

    def __call__(self, step: Any) -> Any:
        """The schedule's value after so many steps."""
        if self.function is None:
            raise InputError(
                "the run used your own schedule; resume in Python, and pass it within agent="
            )
        return self.function(step)


def traced(default: Any, description: str, within: Range | tuple[float, float] = ANY_NUMBER) -> Any:
    """Declares a number of an agent that is a pytree leaf: changing it needs no new compilation.

    Values are read as the field's annotation says, and must lie `within` a `(low, high)`.
    """
    return _field(default, description, within, is_traced=True)


def static(default: Any, description: str, within: Range | tuple[float, float] = ANY_NUMBER) -> Any:
    """Like `traced`, for a setting that changes a shape, a loop's length or a branch."""
    return _field(default, description, within, is_traced=False)


def has_tracer(value: Any) -> bool:
    """Whether a value, or any part of it, is known only once a program runs."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def _field(default: Any, description: str, within: Any, *, is_traced: bool) -> Any:
    if not isinstance(within, Range):
        low, high = within
        within = Range(low, high, f"between {low} and {high}")
    metadata = {"traced": is_traced, "description": description, "within": within}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass_transform(frozen_default=True, kw_only_default=True)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Base of frozen dataclasses that are pytrees and check what users hand in.

    A subclass changes an inherited default by plain assignment, which keeps the description and
    the range. It takes in the settings of other such classes, without their methods, by naming
    them as `includes`. Unflattening skips the checks, since JAX puts any objects in the leaves.
    """

    def __init_subclass__(cls, includes: Sequence[type["Settings"]] = ()) -> None:
        super().__init_subclass__()
        for part in includes:
            cls.__annotations__ = inspect.get_annotations(cls) | typing.get_type_hints(part)
            for name in part.names():
                setattr(cls, name, setting_of(part, name))
        bases = filter(dataclasses.is_dataclass, reversed(cls.__mro__[1:]))
        inherited = {field.name: field for base in bases for field in dataclasses.fields(base)}
        for field in inherited.values():
            default = vars(cls).get(field.name, field)
            if not isinstance(default, dataclasses.Field):
                redeclared = dataclasses.field(default=default, metadata=field.metadata)
                setattr(cls, field.name, redeclared)
                cls.__annotations__ = {field.name: field.type} | inspect.get_annotations(cls)
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        _register_pytree(cls)

    def __new__(cls, *_: Any, **settings: Any) -> Self:
        """Refuses an unknown setting with the nearest names, which `__init__` would not give."""
        known = cls.names()
        for name in settings:
            if name not in known:
                raise unknown_setting(cls.__name__, name, known)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        kinds = typing.get_type_hints(type(self))
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            # Tracers and arrays of values are how a sweep is written.
            is_swept = isinstance(value, jax.core.Tracer) or (
                isinstance(value, jax.Array) and value.ndim > 0
            )
            if not ((is_swept or isinstance(value, Schedule)) and field.metadata.get("traced")):
                within = field.metadata.get("within", ANY_NUMBER)
                value = read_value(field.name, value, kinds[field.name], within)
                object.__setattr__(self, field.name, value)

    @classmethod
    def names(cls) -> list[str]:
        """The names of all settings."""
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def descriptions(cls) -> dict[str, str]:
        """Each setting's help."""
        fields = dataclasses.fields(cls)
        return {field.name: field.metadata.get("description", "") for field in fields}

    def as_dict(self) -> dict[str, Any]:
        """The settings by name; unlike `dataclasses.asdict`, this leaves modules whole."""
        return {name: getattr(self, name) for name in self.names()}

    def replace(self, **changes: Any) -> Self:
        """Returns a checked copy with some settings changed."""
        return dataclasses.replace(self, **changes)


def setting_of(kind: type[Settings], name: str) -> Any:
    """Declares a setting of another class in this one, with the same default, help and range."""
    field = kind.__dataclass_fields__[name]
    return dataclasses.field(default=field.default, metadata=field.metadata)


Part = TypeVar("Part", bound=Settings)


def part_of(whole: Settings, kind: type[Part]) -> Part:
    """The settings of a `kind`, from an object that has them all and has checked them."""
    part = object.__new__(kind)
    vars(part).update({name: getattr(whole, name) for name in kind.names()})
    return part


def _register_pytree(cls: type[Settings]) -> None:
    leaves = [field.name for field in dataclasses.fields(cls) if field.metadata.get("traced")]
    fixed = [name for name in cls.names() if name not in leaves]

    def flatten(settings: Settings) -> tuple[list[Any], tuple[Any, ...]]:
        children = [(jax.tree_util.GetAttrKey(name), getattr(settings, name)) for name in leaves]
        return children, tuple(getattr(settings, name) for name in fixed)

    def unflatten(fixed_values: Any, children: Any) -> Settings:
        settings = object.__new__(cls)
        vars(settings).update(zip(fixed + leaves, (*fixed_values, *children), strict=True))
        return settings

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
