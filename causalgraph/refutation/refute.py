"""Running checks on an effect, with one error rate among them all."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any

from causalgraph.display.progress import progress, working
from causalgraph.errors import (
    CausalGraphError,
    MethodError,
    listing,
    prefixed,
    require_choice,
    require_whole,
)
from causalgraph.estimators.effect import Effect
from causalgraph.refutation import checks as built_in
from causalgraph.refutation.check import Check, Trial, Verdict, Verdicts, require_effect, untested
from causalgraph.values import snake_case

AnyCheck = Check | str | Callable[[Effect], Verdict]

ERROR_RATE = 0.04  # shared by a run; what is left of 5% allows for approximate p-values
_IMPUTATIONS = 5  # in which a failed check is tried
_DEFAULT_DRAWS = 10  # checks judge the average of their draws, which a few settle well enough

_CLASS_NAMES = {snake_case(name): name for name in dir(built_in)}
CHECK_NAMES = tuple(_CLASS_NAMES)


@working("Checking")
def refute(
    effect: Effect, checks: Iterable[AnyCheck] | AnyCheck | None = None, *, seed: int = 0
) -> Verdicts:
    """Try to break an effect, by default with the checks that suit its design.

    A check is one of `cg.checks`, its snake-case name, a subclass of `cg.Check`, or a function
    from the effect to a `cg.Verdict`. A second check of one name is found under `name_2`.

    >>> rng = np.random.default_rng(0)
    >>> data = pd.DataFrame({"x": rng.normal(size=500), "t": rng.integers(2, size=500)})
    >>> data["y"] = data.x + data.t + rng.normal(size=500)
    >>> effect = cg.estimate(cg.identify(cg.Graph("x -> {t y}; t -> y"), "t", "y"), data)
    >>> verdicts = cg.refute(effect)
    >>> verdicts.passed, verdicts["overlap"].status, verdicts["implications"].status
    (True, 'passed', 'inconclusive')
    """
    require_effect(effect)
    require_whole("seed", seed, 0)
    given = default_checks(effect) if checks is None else checks
    several = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    chosen = [_as_check(each) for each in several]
    if not chosen:
        raise MethodError("The list of checks is empty. Leave it out, to run the default ones.")
    for check in chosen:
        if not check.applies(effect):
            raise MethodError(
                f"The check {check.name} does not apply to an effect from "
                f"{type(effect.method).__name__}. Its own are "
                f"{listing(each.name for each in default_checks(effect))}."
            )
    shares = sum(check.share for check in chosen) or 1
    verdicts: dict[str, Verdict] = {}
    for check in progress(chosen, "Checks"):
        trial = Trial(seed, ERROR_RATE * check.share / shares)
        try:
            verdict = _run(check, effect, trial)
        except CausalGraphError as error:
            if checks is not None:
                raise
            verdict = untested("This could not be run.", f" {error}")
        if not isinstance(verdict, Verdict):
            raise MethodError(
                f"The check {check.name} returned a {type(verdict).__name__}. Return a verdict, "
                "such as cg.Verdict('passed', 'What was found.')."
            )
        names = (check.name, *(f"{check.name}_{i}" for i in range(2, len(chosen) + 1)))
        verdicts[next(name for name in names if name not in verdicts)] = verdict
    return Verdicts(verdicts)


def _run(check: Check, effect: Effect, trial: Trial) -> Verdict:
    """A check needs complete rows, so a pooled effect is checked in its imputations.

    One imputation's noise can fail a check, so a failure stands only if most of a few agree, as in
    the median rule of Eekhout, van de Wiel and Heymans (2017).
    """
    if not effect.imputed or isinstance(check, _Function):
        return check.run(effect, trial)
    verdict, count = check.run(effect.imputed[0], trial), len(effect.imputed)
    place = f"In the first of {count} imputations"
    if verdict.status == "failed":
        verdicts = [verdict, *(check.run(each, trial) for each in effect.imputed[1:_IMPUTATIONS])]
        others = [each for each in verdicts if each.status != "failed"]
        place = f"Failed in {len(verdicts) - len(others)} of {len(verdicts)} imputations. In one"
        if 2 * len(others) > len(verdicts):
            verdict, place = others[0], f"{place} of the others"
    return replace(verdict, message=prefixed(f"{place}: ", verdict.message))


def default_checks(effect: Effect) -> tuple[Check, ...]:
    """The checks that suit an effect's design."""
    names = getattr(effect, "checks", effect.method.checks)  # a design may replace the method's
    kinds: Iterable[Any] = map(check_class, names)
    suite = (kind(draws=_DEFAULT_DRAWS) if hasattr(kind, "draws") else kind() for kind in kinds)
    return tuple(check for check in suite if check.applies(effect))


def check_class(name: str) -> type[Check]:
    """The class of a check, from its snake-case name."""
    require_choice("check", name, CHECK_NAMES)
    return getattr(built_in, _CLASS_NAMES[name])  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _Function(Check):
    share = 0.0  # a function sets its own threshold

    function: Callable[[Effect], Verdict]

    @property
    def name(self) -> str:
        name = getattr(self.function, "__name__", "")
        return name if name.isidentifier() else "check"

    def run(self, effect: Effect, trial: Trial) -> Verdict:
        return self.function(effect)


def _as_check(given: object) -> Check:
    if isinstance(given, str):
        kind = check_class(given)
        if needed := [each.name for each in fields(kind) if each.default is MISSING]:
            raise MethodError(
                f"The check {given!r} needs its {listing(needed)}. "
                f"Give it as cg.checks.{kind.__name__}({', '.join(needed)})."
            )
        return kind()
    if isinstance(given, Check):
        return given
    if callable(given) and not isinstance(given, type):
        return _Function(given)
    raise MethodError(
        f"{given!r} is not a check. Give one such as cg.checks.Subset(), with its parentheses, "
        "its name, such as 'subset', or a function from the effect to a cg.Verdict."
    )
