"""The types that an annotation stands for."""

from collections.abc import Iterator
from typing import (
    Annotated,
    Any,
    ClassVar,
    Final,
    NewType,
    TypeAliasType,
    TypeVar,
    Union,
    get_args,
    get_origin,
)

from tidegate.errors import ConfigError


def unaliased(annotation: Any) -> Any:
    """What a `type` alias stands for, with its arguments filled in."""
    alias = get_origin(annotation) or annotation
    if not isinstance(alias, TypeAliasType):
        return annotation
    try:
        value = alias.__value__
    except Exception as error:
        raise ConfigError(f"the alias {alias} cannot be resolved: {error}") from None
    return unaliased(filled(value, alias, get_args(annotation)))


def members(annotation: Any) -> Iterator[Any]:
    """The types that an annotation allows."""
    annotation = unaliased(annotation)
    if get_origin(annotation) in (Annotated, ClassVar, Final):
        yield from members(get_args(annotation)[0])
    elif get_origin(annotation) is Union:
        for member in get_args(annotation):
            yield from members(member)
    # The body of a NewType is JSON, which a plain `str` or `bytes` would not say.
    elif isinstance(annotation, NewType) and annotation.__supertype__ not in (str, bytes):
        yield from members(annotation.__supertype__)
    else:
        yield annotation


def filled(annotation: Any, generic: Any, arguments: tuple[Any, ...]) -> Any:
    """`annotation` with `arguments` in place of the type parameters of `generic`."""
    given = dict(zip(getattr(generic, "__parameters__", ()), arguments, strict=False))
    if isinstance(annotation, TypeVar):
        return given.get(annotation, annotation)
    if given and get_origin(annotation) and (free := getattr(annotation, "__parameters__", ())):
        return annotation[*(given.get(one, one) for one in free)]
    return annotation
