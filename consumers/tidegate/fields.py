"""How a selector's path runs through the fields of a body's type, and how the JSON spells it."""

import dataclasses
from annotationlib import Format
from collections.abc import Mapping, Sequence
from types import NoneType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import AliasChoices, AliasGenerator, BaseModel, RootModel
from pydantic.fields import FieldInfo
from typing_extensions import is_typeddict

from tidegate.annotations import filled, members
from tidegate.errors import ConfigError
from tidegate.schema import suggestion

_LISTS = list, tuple, Sequence
_SCALARS = str, bytes, int, float, bool


def is_model(annotation: Any) -> bool:
    """Whether every type that it allows has named fields."""
    return all(member is NoneType or _fields(member) is not None for member in members(annotation))


def is_index(name: str) -> bool:
    return name.removeprefix("-").isdecimal()


def attribute_path(annotation: Any, path: tuple[str, ...], *, in_json: bool = False) -> tuple[str, ...]:
    """`path` with aliases replaced by attribute names. A field that the model lacks is refused."""
    if not path or not (found := _in_each(annotation, path[0])):
        return path
    name, owners = path[0], [owner for owner, _ in found]
    if in_json and all(owner in _SCALARS for owner in owners):
        return path
    fields = [field for _, field in found if field]
    if not fields and not any(_has_property(owner, name) for owner in owners):
        if any((get_origin(owner) or owner) in _LISTS for owner in owners):
            raise ConfigError(f"a list takes an index, such as 0, not {name!r}")
        known = {spelling: None for owner in owners for spelling in _fields(owner) or ()}
        raise ConfigError(f"the body has no field {name!r}{suggestion(name, list(known))}")
    if (
        in_json
        and not fields
        and not any(name in getattr(one, "model_computed_fields", ()) for one in owners)
    ):
        raise ConfigError(
            f"{name!r} is not a field of the JSON, which selectors read when there is a route_by=. "
            "Name a field, or pass a function"
        )
    attribute = fields[0][0] if fields else name
    for _, field in () if in_json else found:
        if field and field[0] != attribute:
            raise ConfigError(
                f"{name!r} is {attribute!r} in one type and {field[0]!r} in another. "
                "Give the attributes one name, or pass a function"
            )
    inner = Union[*(one for _, inner in fields for one in members(inner))] if fields else Any
    return attribute, *attribute_path(inner, path[1:], in_json=in_json)


def json_paths(annotation: Any, path: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Each way in which the JSON may spell `path`, in the order that pydantic tries them."""
    found: list[tuple[str, ...]] = []
    for owner, field in _in_each(annotation, path[0]) if path else ():
        if field:
            attribute, inner = field
            tails = json_paths(inner, path[1:])
            found += [head + tail for head in _spellings(owner, attribute) for tail in tails]
    return list(dict.fromkeys(found)) or [path]


def literal_values(annotation: Any, path: tuple[str, ...]) -> list[Any]:
    """The values that a `Literal` field allows, over all the models of a union."""
    found: list[Any] = []
    for member in members(annotation):
        if not path:
            found += get_args(member) if get_origin(member) is Literal else ()
        elif field := (_fields(member) or {}).get(path[0]):
            found += literal_values(field[1], path[1:])
    return found


def _in_each(annotation: Any, name: str) -> list[tuple[Any, tuple[str, Any] | None]]:
    """Each allowed type with its field. One model's alias also stands for that attribute in the others."""
    found = [(owner, _field(owner, name)) for owner in members(annotation) if owner is not NoneType]
    attribute = next((field[0] for _, field in found if field), name)
    return [(owner, field or _field(owner, attribute)) for owner, field in found]


def _has_property(owner: Any, name: str) -> bool:
    return hasattr(owner, name) and not callable(getattr(owner, name))


def _field(owner: Any, name: str) -> tuple[str, Any] | None:
    """The attribute and its annotation. A type that does not list its fields may have any."""
    if (fields := _fields(owner)) is not None:
        return fields.get(name)
    kind, arguments = get_origin(owner) or owner, get_args(owner)
    if kind in _LISTS:
        item = arguments[0] if arguments and arguments[1:] in ((), (...,)) else Any
        return (name, item) if is_index(name) else None
    if kind in _SCALARS:
        return None
    return name, arguments[-1] if kind in (dict, Mapping) and arguments else Any


def _fields(model: Any) -> dict[str, tuple[str, Any]] | None:
    """By name and by alias: the attribute and its annotation."""
    if isinstance(model, type) and issubclass(model, BaseModel):
        # A field whose type is defined after the model has no annotation or alias until then.
        model.model_rebuild(raise_errors=False)
        return {
            spelling: (name, field.annotation)
            for name, field in model.model_fields.items()
            for spelling in (name, field.validation_alias)
            if isinstance(spelling, str)
        }
    model, arguments = get_origin(model) or model, get_args(model)
    if dataclasses.is_dataclass(model) or is_typeddict(model):
        hints = get_type_hints(model, format=Format.FORWARDREF)
        return {name: (name, filled(annotation, model, arguments)) for name, annotation in hints.items()}
    return None


def _spellings(model: Any, attribute: str) -> list[tuple[str, ...]]:
    model = get_origin(model) or model
    if isinstance(model, type) and issubclass(model, RootModel):
        return [()]
    config = getattr(model, "model_config", None) or getattr(model, "__pydantic_config__", {})
    alias = _alias(model, attribute, config.get("alias_generator"))
    if alias is None or not config.get("validate_by_alias", True):
        return [(attribute,)]
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
    if config.get("validate_by_name") or config.get("populate_by_name"):
        choices = [*choices, attribute]
    return [(one,) if isinstance(one, str) else tuple(map(str, one.path)) for one in choices]


def _alias(model: Any, attribute: str, generator: Any) -> Any:
    if field := getattr(model, "__pydantic_fields__", {}).get(attribute):
        return field.validation_alias
    if _fields(model) is None:
        return None
    # Pydantic keeps no fields on a plain dataclass or a TypedDict.
    hint = get_type_hints(model, include_extras=True, format=Format.FORWARDREF)[attribute]
    default = getattr(getattr(model, "__dataclass_fields__", {}).get(attribute), "default", None)
    declared = FieldInfo.from_annotated_attribute(hint, default)
    if isinstance(generator, AliasGenerator):
        generator = generator.validation_alias or generator.alias
    return declared.validation_alias or (generator and generator(attribute))
