"""The settings schema, and its three layers: code, then `tidegate.toml`, then `TIDEGATE_*` variables."""

import os
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ByteSize, Field, SecretStr

from tidegate.errors import ConfigError
from tidegate.overload.levels import Level, Priority, level_named
from tidegate.overload.policy import Row
from tidegate.overload.thresholds import SHARES, Thresholds
from tidegate.schema import Schema, Word, suggestion
from tidegate.units import Duration, PositiveDuration, Rate

DEFAULT_FILE = "tidegate.toml"
ANY_TENANT = "*"
_PREFIX = "TIDEGATE_"
_FILE_VARIABLE = f"{_PREFIX}CONFIG"
_LARGEST_FILE = 8 << 20
# Kubernetes sets these for any Service whose name starts with "tidegate".
_SERVICE_LINK = re.compile(r"TIDEGATE_([A-Z0-9]+_)*(SERVICE_HOST|SERVICE_PORT\w*|PORT(_\d+_\w+)?)")


def _address(value: object) -> object:
    if not isinstance(value, str | int):
        return value
    host, _, port = str(value).strip().rpartition(":")
    if "/" in host or not (port.isdecimal() and int(port) < 65536):
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:9464")
    return host.strip("[]") or "127.0.0.1", int(port)


def _size(value: object) -> object:
    # pydantic ignores what follows the first number and word, so "1,024 KB" would be one byte.
    if isinstance(value, str) and not re.fullmatch(r"\s*\d*\.?\d+\s*[A-Za-z]*\s*", value):
        raise ValueError("expected a size such as '64MiB', '1.5GB' or a number of bytes, with no separators")
    return value


class SourceSettings(Schema):
    """The options of `handler` that operators may override for a source."""

    priority: Word[Priority] = Field("default", description="Who goes first, and who yields under overload.")
    max_concurrency: int | None = Field(
        None, ge=1, description="Most calls at once. 1,000 if unset, or 100 for a plain `def`."
    )
    timeout: PositiveDuration = Field(300.0, description="Longest time for one call of the handler.")
    max_cost: float | None = Field(None, ge=0, description="Above this a message is costly.")
    on_expired: Word[Literal["park", "drop"]] = Field("park", description="For messages past their deadline.")
    on_unrouted: Word[Literal["park", "skip"]] = Field("park", description="For messages no handler takes.")
    batch_size: int | None = Field(None, ge=1, le=100_000, description="Most messages in one batch.")
    batch_wait: Duration = Field(0.05, description="Longest wait for a batch to fill.")


class DependencySettings(Schema):
    max_concurrency: int = Field(1000, ge=1, description="Most calls at once, in each process.")
    adaptive: bool = Field(True, description="Find the limit. Otherwise it is `max_concurrency`.")
    rate: Rate | None = Field(None, description="Most calls in a period, for the whole group.")
    timeout: PositiveDuration | None = Field(None, description="Longest time for one call.")


class TenantSettings(Schema):
    weight: float = Field(1.0, ge=0.01, le=1000, description="Share of handler time, relative to others.")
    max_concurrency: int | None = Field(None, ge=1, description="Most calls at once, in each process.")
    rate: Rate | None = Field(None, description="Most starts in a period, in each process.")


class Settings(Schema):
    broker: SecretStr | None = Field(None, description="The broker's URL.")
    group: str | None = Field(
        None, pattern=r"^[A-Za-z0-9._-]{1,100}$", description="The name shared by a service's replicas."
    )
    metrics: Annotated[tuple[str, int] | None, BeforeValidator(_address)] = Field(
        None, description="HOST:PORT for /metrics, /healthz and /readyz. Off if unset."
    )
    create_sources: bool = Field(False, description="Create a missing source instead of waiting for it.")
    grace: Duration = Field(25.0, description="How long running handlers get to finish at shutdown.")
    buffer_messages: int = Field(10_000, ge=1, description="Most messages read ahead from one source.")
    buffer_bytes: Annotated[ByteSize, BeforeValidator(_size)] = Field(
        ByteSize(64 << 20),
        ge=1,
        description="Most bytes of bodies, keys and headers held, split evenly among the sources.",
    )
    sources: dict[str, SourceSettings] = Field(default_factory=dict)
    dependencies: dict[str, DependencySettings] = Field(default_factory=dict)
    tenants: dict[str, TenantSettings] = Field(default_factory=dict)
    policy: dict[Annotated[Level, BeforeValidator(level_named)], Row] = Field(default_factory=dict)
    signals: dict[str, Thresholds] = Field(default_factory=dict)


def load_settings(
    code: Settings, file: str | os.PathLike[str] | None = None, *overrides: Settings
) -> Settings:
    """Lay the file, the environment and any overrides over `code`. Only the default file may be missing."""
    file = file or os.environ.get(_FILE_VARIABLE, "").strip()
    file = file or (DEFAULT_FILE if os.path.exists(DEFAULT_FILE) else None)
    layers = [Settings.check(read_toml(Path(file)), str(file))] if file else []
    layers += [Settings.check(values, name) for name, values in _variables()]
    for layer in (*layers, *overrides):
        code = _merged(code, layer)
    return code


def sections_for[T](name: str, sections: Mapping[str, T]) -> list[T]:
    """The sections that apply to `name`, in order. `payments_eu` reaches `Payments.EU`, as variables must."""
    return [section for key, section in sections.items() if key in (name, plain(name))]


def thresholds_for(name: str, default: Thresholds, sections: Mapping[str, Thresholds]) -> Thresholds:
    """A signal's own thresholds with its sections over them, which together must still be in order."""
    for section in sections_for(name, sections):
        default = section.over(default)
    for _, enter, _ in default.steps():
        if name in SHARES and enter > 1:
            raise ConfigError(
                f"signals.{name}: a share never reaches {enter:g}. Write '{enter:g}%', or 'off'"
            )
    values = {"signals": {name: default.model_dump(exclude_none=True)}}
    return Settings.check(values, "With the thresholds that are left as they were").signals[name]


def refuse_strays(table: str, sections: Collection[str], names: Collection[str]) -> None:
    for key in sections:
        if key not in names and key not in map(plain, names):
            raise ConfigError(f"{table}.{key!r} matches nothing in this app{suggestion(key, list(names))}")


def plain(name: str) -> str:
    """A name as an environment variable spells it."""
    return re.sub(r"\W", "_", name.lower())


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            if len(text := file.read(_LARGEST_FILE + 1)) <= _LARGEST_FILE:
                return tomllib.loads(text)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    raise ConfigError(f"{path} is larger than {_LARGEST_FILE >> 20} MiB")


def _variables() -> Iterator[tuple[str, dict[str, Any]]]:
    for name, text in sorted(os.environ.items()):
        upper = name.upper()
        ours = upper.startswith(_PREFIX) and upper != _FILE_VARIABLE and not _SERVICE_LINK.fullmatch(upper)
        if ours and text.strip():
            values: Any = text.strip()
            for key in reversed(_path(name[len(_PREFIX) :].lower())):
                values = {key: values}
            yield name, values


def _path(variable: str) -> list[str]:
    """A section's name is all between its table and its key, since it may have underscores anywhere."""
    if (match := re.fullmatch(r"(.+?)__(.+)__(.+)", variable)) is None:
        return variable.split("__")
    table, name, key = match.groups()
    return [table, ANY_TENANT if (table, name) == ("tenants", plain(ANY_TENANT)) else name, key]


def _merged(base: Any, layer: Any) -> Any:
    if isinstance(base, dict):
        # The layer's keys go last, so that they win in `sections_for`.
        kept = {key: value for key, value in base.items() if key not in layer}
        return kept | {key: _merged(base.get(key), value) for key, value in layer.items()}
    if isinstance(base, Schema):
        given = layer.model_fields_set
        return base.model_copy(
            update={key: _merged(getattr(base, key), getattr(layer, key)) for key in given}
        )
    return layer
