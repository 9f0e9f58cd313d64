"""Front-door sets: mediators that carry the whole effect and share no open back door.

Pearl's conditions, with covariates that the treatment does not affect, come to two. The mediators
intercept every causal path; and once the arrows out of them and out of the treatment are cut, the
covariates separate them from both the treatment and the outcome. Dropping a mediator only restores
arrows, so pruning the offenders leaves the largest such set (Jeong, Tian and Bareinboim 2022).
"""

from collections.abc import Set

from causalgraph.graph.d_separation import d_connected, minimal_separator, reachable
from causalgraph.identification.backdoor import Backdoor


def find_frontdoor(
    backdoor: Backdoor, given: Set[str] | None = None
) -> tuple[set[str], Set[str]] | None:
    """Mediators and the covariates to hold fixed with them (`given`, if stated), or None."""
    treatment, outcome, dag = backdoor.treatment, backdoor.outcome, backdoor.graph.dag
    ends = {treatment, outcome}
    selected = backdoor.selected
    usable = (backdoor.allowed - backdoor.affected) & dag.ancestors(ends | selected)
    held = (usable if given is None else given) | selected

    def offenders(mediators: set[str]) -> set[str]:
        return mediators & d_connected(dag.cut(mediators | {treatment}), ends, held)

    largest = (backdoor.causal & backdoor.graph.measured) - ends
    while dropped := offenders(largest):
        largest -= dropped
    unintercepted = dag.cut(largest).descendants([treatment])
    if not largest or outcome in unintercepted:
        return None

    # Fewer mediators are easier to model: take the first on each path, and then what they need.
    mediators = largest & unintercepted
    while offenders(mediators):
        nearby = reachable(dag.cut(mediators | {treatment}), mediators, held | largest, held)
        mediators = largest & nearby
    if given is None:
        cut = dag.cut(mediators | {treatment})
        given = minimal_separator(cut, mediators, ends, usable, selected) or set()
    return mediators, given
