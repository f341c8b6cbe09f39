"""The base of every settings model, and how its errors are worded."""

import difflib
from collections.abc import Mapping
from typing import Annotated, Any, Self, get_args

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, ValidationError, model_validator

from tidegate.errors import ConfigError

type Word[T] = Annotated[
    T, BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
]
"""One of a fixed set of words, in any letter case."""


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        spelled = {str(key).lower().replace("-", "_"): value for key, value in values.items()}
        if len(spelled) < len(values):
            raise ValueError("one setting is given twice, in different spellings")
        for key, value in spelled.items():
            if key not in cls.model_fields:
                raise ValueError(f"unknown setting {key!r}{suggestion(key, list(cls.model_fields))}")
            kind = cls.model_fields[key].annotation
            # pydantic would read `max_concurrency = true` as 1.
            if value is True and {int, float, ByteSize} & {kind, *get_args(kind)}:
                raise ValueError(f"{key}: expected a number, not true")
        return spelled

    @classmethod
    def check(cls, values: Mapping[str, Any], where: str) -> Self:
        """Validate, or raise one `ConfigError` that names `where` and the setting, but never its value."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = [
                ": ".join(filter(None, [_path(problem["loc"]), problem["msg"].removeprefix("Value error, ")]))
                for problem in error.errors()
            ]
            raise ConfigError(f"{where}: {'; '.join(problems)}") from None

    def given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set}

    def overlaid(self, *others: Schema) -> Self:
        """A copy with whatever the others set explicitly, the last one winning."""
        return self.model_copy(update={k: v for other in others for k, v in other.given().items()})


def suggestion(word: str, known: list[str]) -> str:
    if close := difflib.get_close_matches(word, known, n=1):
        return f" (did you mean {close[0]!r}?)"
    return f" (known: {', '.join(known)})" if known else ""


def _path(location: tuple[int | str, ...]) -> str:
    return ".".join(part if str(part).isprintable() else repr(part) for part in map(str, location))
