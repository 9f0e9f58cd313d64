"""Terms as users write them: columns, and products of columns. They are never evaluated."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import groupby, product

from causalgraph.data.sample import Sample
from causalgraph.errors import MethodError, listing, suggestion

Term = tuple[str, ...]  # the columns that are multiplied, sorted
Factor = tuple[str, int]  # a column, and the code of one of its levels or NUMBER
Feature = tuple[Factor, ...]  # one column of a design matrix

NUMBER = -1


def as_names(value: Iterable[str] | str, option: str) -> tuple[str, ...]:
    """An option that lists names, as a tuple. One name alone stands for a list of it."""
    names = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not all(isinstance(name, str) for name in names):
        raise MethodError(f"{option} must be a list of names, such as ['age'], not {value!r}.")
    return names


def read_terms(texts: Sequence[str] | None, covariates: Sequence[str]) -> tuple[Term, ...]:
    """The terms that the texts spell; each covariate once if there are none.

    >>> read_terms(["age", "sex * age", "age*sex"], ["age", "sex"])
    (('age',), ('age', 'sex'))
    """
    if texts is None:
        return tuple((name,) for name in covariates)
    terms = [
        (text,) if text in covariates else tuple(sorted(part.strip() for part in text.split("*")))
        for text in texts
    ]
    for text, term in zip(texts, terms, strict=True):
        for name in term:
            if name not in covariates:
                raise MethodError(
                    f"The term {text!r} has a part that is not in the adjustment set "
                    f"({listing(covariates, 12) or 'it is empty'}).{suggestion(name, covariates)} "
                    "A term is one of those columns, or a product such as 'age*age'."
                )
    return tuple(dict.fromkeys(terms))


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
