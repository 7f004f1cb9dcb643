"""Parametrised test methods. pytest's own mark does not work on a unittest class."""

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from rankwise._settings import UsageError

Function = TypeVar("Function", bound=Callable[..., Any])
_Axis = list[tuple[str, dict[str, Any]]]  # for each case, its part of the name and its arguments


def _label(name: str, value: object, index: int) -> str:
    # The name must be the same in every process, which the repr of most objects is not.
    plain = isinstance(value, str | int | float | None) or type(value).__name__ == "dtype"
    text = str(value).removeprefix("torch.") if plain else getattr(value, "__name__", index)
    return f"{name}_{text}".replace("-", "minus" if isinstance(value, int | float) else "_")


def parametrize(
    names: str, values: Iterable[Any], *, ids: Sequence[str] | None = None
) -> Callable[[Function], Function]:
    """Make a test of each value, passed by keyword. `names` is comma-separated. It stacks."""
    keys = [name.strip() for name in names.split(",") if name.strip()]
    rows = [(value,) if len(keys) == 1 else tuple(value) for value in values]
    if not rows or any(len(row) != len(keys) for row in rows):
        raise UsageError(
            f"parametrize({names!r}) needs one or more cases of {len(keys)} values each"
        )
    if ids is not None and len(ids) != len(rows):
        raise UsageError(f"parametrize({names!r}) has {len(rows)} cases but {len(ids)} ids")
    axis: _Axis = []
    for index, row in enumerate(rows):
        arguments = dict(zip(keys, row, strict=True))
        labels = (_label(name, value, index) for name, value in arguments.items())
        axis.append((ids[index] if ids else "_".join(labels), arguments))

    def mark(test: Function) -> Function:
        test._rankwise_axes = [axis, *getattr(test, "_rankwise_axes", [])]  # type: ignore[attr-defined]
        return test

    return mark


def _bind(test: Callable[..., Any], name: str, arguments: dict[str, Any]) -> Callable[..., Any]:
    @functools.wraps(test)
    def case(self: object, *args: Any, **kwargs: Any) -> Any:
        return test(self, *args, **arguments, **kwargs)

    del case._rankwise_axes  # type: ignore[attr-defined]
    case.__name__ = name
    return case


def expand(cls: type) -> None:
    """Replace each parametrised method of `cls`, its mixins' included, with its cases."""
    for name in dir(cls):
        test = inspect.getattr_static(cls, name, None)
        if not inspect.isfunction(test) or not hasattr(test, "_rankwise_axes"):
            continue
        setattr(cls, name, None)
        for combination in itertools.product(*test._rankwise_axes):
            labels, arguments = zip(*combination, strict=True)
            unique = re.sub(r"\W", "_", "_".join((name, *labels)))
            while unique in vars(cls):
                unique += "_"
            merged = {key: value for part in arguments for key, value in part.items()}
            setattr(cls, unique, _bind(test, unique, merged))
