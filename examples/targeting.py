"""An e-mail campaign, from the graph to a rule for whom to mail."""

import numpy as np

import causalgraph as cg

graph = cg.Graph("{tenure visits plan} -> {mailed spend}; mailed -> opened -> spend")


def lift(visits, plan):
    """What an opened mail adds: much for lapsed customers on the basic plan, little for others."""
    return np.where((visits < 4) & (plan == "basic"), 12, 1)


world = cg.StructuralModel(
    graph,
    {
        "tenure": cg.Additive(),
        "visits": cg.Categorical(dict.fromkeys(range(10), 1)),
        "plan": cg.Categorical({"basic": 3, "plus": 2, "family": 1}),
        "mailed": cg.Bernoulli(lambda tenure, visits, plan: 0.25 + 0.05 * visits),
        "opened": cg.Bernoulli(lambda mailed: 0.5 * mailed),
        "spend": cg.Additive(
            lambda tenure, visits, plan, opened: 20 + tenure + visits + opened * lift(visits, plan)
        ),
    },
)
customers = world.sample(6000)

effect = cg.estimate(cg.identify(graph, "mailed", "spend"), customers)
who = cg.heterogeneity(effect)
policy = who.policy(cost=2)  # a mail, with its voucher, costs 2
print(effect, who, policy, sep="\n\n")

new = world.sample(5, seed=1)[list(who.on)]
print(new.join(who.predict(new)).join(policy.assign(new)))

try:
    cg.heterogeneity(effect, on=["visits", "opened"])
except cg.MethodError as refusal:
    print(refusal)
