"""Instruments: nodes that move with the treatment and reach the outcome only through it.

Given covariates, an instrument is d-connected to the treatment, and d-separated from the outcome
once the causal paths' first arrows are cut. If any ancestral covariates make a node an instrument,
the separator nearest the outcome does (van der Zander, Textor and Liśkiewicz 2015). Neither
instruments nor covariates may be effects of the treatment.
"""

from collections.abc import Set

from causalgraph.graph.d_separation import (
    bayes_ball,
    d_connected,
    minimal_separator,
    open_path,
    reachable,
)
from causalgraph.identification.backdoor import Backdoor


def find_instruments(
    backdoor: Backdoor, given: Set[str] | None = None
) -> tuple[set[str], Set[str]] | None:
    """All instruments that are valid under one set of covariates (`given`, if stated), or None."""
    held = _covariates(backdoor) if given is None else given
    instruments = _valid(backdoor, held | backdoor.selected)
    return (instruments, held) if instruments else None


def _valid(backdoor: Backdoor, held: Set[str]) -> set[str]:
    relevant = d_connected(backdoor.dag, [backdoor.treatment], held) & backdoor.allowed
    return relevant - d_connected(backdoor.dag, [backdoor.outcome], held) - backdoor.affected - held


def _covariates(backdoor: Backdoor) -> set[str]:
    """A minimal set of covariates that serves as many of the closest instruments as it can."""
    dag, treatment, outcome = backdoor.dag, {backdoor.treatment}, {backdoor.outcome}
    selected = backdoor.selected
    usable = backdoor.allowed - backdoor.affected - selected
    upstream = dag.ancestors(outcome | selected)
    inseparable = reachable(dag, outcome, usable | selected, upstream)
    shield = (inseparable & upstream & usable) | selected

    # Holding the outcome's own causes fixed finds most instruments in one search.
    chosen = _valid(backdoor, shield)
    chosen &= d_connected(dag, treatment, shield | chosen)
    held = (chosen and minimal_separator(dag, outcome, chosen, usable, selected)) or set()

    # The rest descend from a hidden cause of the outcome, and each needs a search of its own.
    exposed = (d_connected(dag, outcome, shield) & usable) - inseparable
    closest = reachable(dag, treatment, usable | selected, upstream)
    opened = dag.ancestors(exposed | outcome | selected)
    for node in dict.fromkeys(node for node, _ in bayes_ball(dag, treatment, shield, opened)):
        if node in exposed and (node in closest or not chosen):
            wider = minimal_separator(dag, outcome, chosen | {node}, usable, selected)
            if wider is None or not open_path(dag, {node}, treatment, wider | selected):
                continue
            if chosen <= d_connected(dag, treatment, wider | selected):
                chosen, held = chosen | {node}, wider
    return held
