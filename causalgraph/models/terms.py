"""Terms as users write them: columns, their powers and products. They are never evaluated."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import groupby, product

from causalgraph.data.sample import Sample
from causalgraph.errors import MethodError, listing, suggestion

Term = tuple[str, ...]  # the columns that are multiplied, sorted
Factor = tuple[str, int]  # a column, and the code of one of its levels or NUMBER
Feature = tuple[Factor, ...]  # one column of a design matrix

NUMBER = -1
MOST_POWER = 6
_POWER = re.compile(r"(.+?)\s*\^\s*([0-9]{1,9})")


def as_names(value: Iterable[str] | str, option: str) -> tuple[str, ...]:
    """An option that lists names, as a tuple. One name alone stands for a list of it."""
    names = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not all(isinstance(name, str) for name in names):
        raise MethodError(f"{option} must be a list of names, such as ['age'], not {value!r}.")
    return names


def read_terms(texts: Sequence[str] | None, covariates: Sequence[str]) -> tuple[Term, ...]:
    """The terms that the texts spell; each covariate once if there are none.

    >>> read_terms(["age", "sex * age", "age:sex", "age^2"], ["age", "sex"])
    (('age',), ('age', 'sex'), ('age', 'age'))
    """
    if texts is None:
        return tuple((name,) for name in covariates)
    terms = [tuple(sorted(factors_of(text, covariates))) for text in texts]
    for text, term in zip(texts, terms, strict=True):
        for name in term:
            if name not in covariates:
                raise MethodError(
                    f"The term {text!r} has a part that is not in the adjustment set "
                    f"({listing(covariates, 12) or 'it is empty'}).{suggestion(name, covariates)} "
                    "A term is one of those columns, a power such as 'age^2', or a product such as "
                    "'age:sex'. Only a model of the outcome may hold the treatment."
                )
    return tuple(dict.fromkeys(terms))


def factors_of(text: str, columns: Sequence[str]) -> list[str]:
    """The names that a term multiplies. A column's own name is never taken apart.

    >>> factors_of("I(age**2):dose", ["age"])
    ['age', 'age', 'dose']
    """
    if text in columns or (text := text.strip()) in columns:
        return [text]
    if is_wrapped := re.fullmatch(r"I\(([^()]*)\)", text):
        text = is_wrapped[1]
    text = text.replace("**", "^")
    for sign in "*:":
        if len(parts := re.split(rf"[{sign}](?![^(]*\))", text)) > 1:
            return [name for part in parts for name in factors_of(part, columns)]
    if not (power := _POWER.fullmatch(text)):
        return [text]
    if not 1 <= int(power[2]) <= MOST_POWER:
        raise MethodError(
            f"The power in {text!r} must be from 1 to {MOST_POWER}. For more bends, use Spline."
        )
    return [power[1]] * int(power[2])


def holds_treatment(text: str, sample: Sample) -> bool:
    """Whether a term is the treatment, or a product with it."""
    return sample.treatment in factors_of(text, (*sample.covariates, sample.treatment))


def features_of(term: Term, sample: Sample) -> list[Feature]:
    """A term's features: one for each combination of the levels of its category columns."""
    choices: list[list[Feature]] = [
        [((name, code),) for code in range(len(sample.levels[name]))]
        if name in sample.levels
        else [((name, NUMBER),) * len(list(repeats))]
        for name, repeats in groupby(term)
    ]
    return [sum(parts, ()) for parts in product(*choices)]


def feature_name(feature: Feature, sample: Sample) -> str:
    """A feature as a table shows it, such as `age*race[black]`."""
    return "*".join(
        sample.label(name) + ("" if code == NUMBER else f"[{sample.levels[name][code]}]")
        for name, code in feature
    )
