"""The two ways from a payoff to the arms' adjusted means of it.

Both give every row a pseudo-outcome that is free of censoring, and let the method compare the arms'
means of that, as it would any outcome's.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from causalgraph.data.block import Block, ByRow, Floats
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.positivity import Support
from causalgraph.estimators.aipw import aipw, weighted
from causalgraph.estimators.arms import ArmFit
from causalgraph.estimators.scores import Scored, Task, inverse_weights
from causalgraph.estimators.survival.follow_up import EVENT, require_follow_up
from causalgraph.estimators.survival.hazards import ROLES, Hazards
from causalgraph.estimators.survival.incidence import Incidence, Payoff, cox
from causalgraph.models.fitted import Fitted, Given
from causalgraph.parallel import cached_property


class Mean(NamedTuple):
    """A method's fit of one pseudo-outcome."""

    fit: ArmFit
    outcome: ByRow

    def influence(self, block: Block) -> Floats:
        """Each row's influence on the two means."""
        return self.fit.estimates.influence(block.changed(y=self.outcome(block)))

    def debiased(self) -> Mean | None:
        """The same with flexible outcome models, for a method that can leave a bias."""
        return Mean(fit, self.outcome) if (fit := self.fit.debiased()) else None


@dataclass(frozen=True, eq=False)
class WeightedMeans:
    """Means of the pseudo-values of Aalen-Johansen curves with a method's own weights.

    A method that only weights gives back the curves' own values. One that goes on to a regression
    corrects them. Censoring must be independent within an arm.
    """

    sample: Sample
    times: Floats
    method: Callable[[Sample], Any]  # from rows with an ordinary outcome to their `ArmFit`

    @cached_property
    def curves(self) -> Incidence:
        """The weighted curves."""
        fit = self._mean(lambda block: block.y).fit
        require_follow_up(fit.sample, fit.weights)
        return Incidence.of(fit.sample, self.times, fit.weights)

    def of(self, payoffs: Sequence[Payoff]) -> list[Mean]:
        """The means of each payoff."""
        return [self._mean(self.curves.pseudo_values(payoff)) for payoff in payoffs]

    def of_hazard_ratio(self) -> Mean:
        """Means whose difference is the coefficient of a weighted Cox model."""
        return self._mean(cox(self.curves.exits[:, EVENT], self.curves.at_risk).at_exit)

    def support(self) -> Sequence[Support]:
        """The evidence on the positivity of staying uncensored: none without a model."""
        return ()

    def _mean(self, outcome: ByRow) -> Mean:
        return Mean(self.method(_with_outcome(self.sample, outcome)), outcome)


@dataclass(frozen=True, eq=False)
class ModelledMeans:
    """AIPW of augmented IPCW outcomes, or else g-computation from the same event models."""

    found: Scored
    task: Task
    hazards: Hazards
    is_augmented: bool
    is_orthogonal: bool  # as for `weighted`
    most: float  # of a row's weight, for its treatment and its censoring together

    @cached_property
    def curves(self) -> Incidence:
        """The curves weighted for the treatment alone, from which the estimates start."""
        require_follow_up(sample := self.found.sample)
        weights = weighted(self.found, self.task, {}, most=self.most).weights
        return Incidence.of(sample, self.hazards.crude.times, weights)

    def of(self, payoffs: Sequence[Payoff]) -> list[Mean]:
        """The means of each payoff."""
        sample, weight = (
            self.found.sample,
            partial(inverse_weights, self.found.score, self.task.target),
        )
        places = np.zeros(sample.n_given, np.int32)
        places[sample.gather(lambda block: block.row)] = np.arange(sample.n)

        def by_row(values: Floats) -> ByRow:
            return lambda block: values[places[block.row]]

        tables = self.hazards.outcomes(payoffs, sample, lambda block: self.most / weight(block))
        return [self._mean(*map(by_row, table)) for table in tables]

    def of_hazard_ratio(self) -> Mean:
        """Means whose difference is Cox's coefficient had nobody been censored.

        They take one Newton step from the coefficient of the weighted curves.
        """
        return self.of([cox(self.curves.masses[:, 0], self.curves.free)])[0]

    def support(self) -> Sequence[Support]:
        """The evidence on the positivity of staying uncensored."""
        weight = partial(self.task.target.weight, score=self.found.score)
        return [self.hazards.support(self.found.sample, weight)]

    def _mean(self, control: ByRow, treated: ByRow, outcome: ByRow) -> Mean:
        found = replace(self.found, sample=_with_outcome(self.found.sample, outcome))
        expected = {0: Given(control), 1: Given(treated)}
        fit = weighted(found, self.task, expected, is_orthogonal=self.is_orthogonal, most=self.most)
        nuisance: Mapping[str, list[Fitted]] = {
            "propensity": [found.fitted],
            **{ROLES[cause]: [hazard] for cause, hazard in self.hazards.by_cause.items()},
        }
        # The hazards count as known, which leaves only the score's stage.
        fit = replace(fit, first_stages=fit.first_stages[len(expected) :], nuisance=nuisance)
        if self.is_augmented:
            return Mean(fit, outcome)
        # As for a learner, AIPW gives g-computation its standard error, and shows its bias.
        values = aipw(found.sample, self.task, expected, None).values
        return Mean(replace(fit, values=values, weights=None, debiased=lambda: fit), outcome)


def _with_outcome(sample: Sample, outcome: ByRow) -> Sample:
    return replace(sample.map(lambda block: block.changed(y=outcome(block))), is_binary=False)
