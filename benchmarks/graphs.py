"""The random graphs that `features` and `peers` are timed on."""

import random


def random_text(size, edges_per_node=3):
    """dagitty text of a random DAG, whose treatment and outcome have many ancestors."""
    rng = random.Random(size)
    treatment, outcome = f"v{size * 2 // 3}", f"v{size - 1}"
    lines = [f"{treatment} [exposure]", f"{outcome} [outcome]", f"{treatment} -> {outcome}"]
    for node in range(1, size):
        earlier = range(max(0, node - size // 10), node)
        lines += [f"v{cause} -> v{node}" for cause in rng.choices(earlier, k=edges_per_node)]
    return "dag {\n" + "\n".join(lines) + "\n}", treatment, outcome
