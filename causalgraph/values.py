"""Results and options as ordinary values: immutable, picklable, and convertible to JSON."""

from __future__ import annotations

import copyreg
import io
import pickle
import re
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, Self, TypeVar

import numpy as np

T = TypeVar("T")


class Result:
    """An immutable result that `pickle` can store, although it holds functions of its fit."""

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def reducer_override(self, value: object) -> Any:
                # Results within results go into the one stream, so they go on sharing their rows.
                if isinstance(value, Result):
                    return copyreg.__newobj__, (type(value),), vars(value)  # type: ignore[attr-defined]
                return super().reducer_override(value)

        Pickler(stream := io.BytesIO()).dump(self)
        return pickle.loads, (stream.getvalue(),)


class FrozenDict(Mapping[Any, T]):
    """A read-only dict, which is hashable if its values are."""

    def __init__(self, items: Mapping[Any, T] | None = None) -> None:
        self._items: dict[Any, T] = dict(items or {})

    def __getitem__(self, key: Any) -> T:
        return self._items[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


def snake_case(name: str) -> str:
    """A class's name as study files spell it.

    >>> snake_case("DoublyRobust"), snake_case("SyntheticDiD")
    ('doubly_robust', 'synthetic_did')
    """
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name).lower()


def plain(value: Any) -> Any:
    """A value as strict JSON holds it. A number that is not finite becomes None.

    >>> plain({"ci": (np.float64(1), np.inf)})
    {'ci': [1.0, None]}
    """
    if isinstance(value, np.generic | np.ndarray):
        return plain(value.tolist())
    if isinstance(value, float):
        return value if np.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if hasattr(value, "get_params") and not isinstance(value, type):  # a scikit-learn estimator
        return {"name": type(value).__name__, **plain(value.get_params(deep=False))}
    if is_dataclass(value):
        options = {field.name: plain(getattr(value, field.name)) for field in fields(value)}
        return {"name": snake_case(type(value).__name__), **options}
    return getattr(value, "__name__", None) or str(value)
