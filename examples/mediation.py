"""How much of a course's effect on pay comes from skills? In these simulated rows, 60%."""

import numpy as np
import pandas as pd

import causalgraph as cg

rng = np.random.default_rng(0)
schooling, whim, talent, luck = rng.normal(size=(4, 4000))
course = schooling + 2 * whim > 0
skills = course + schooling + talent
pay = 2 * course + (2 + course) * skills + schooling**2 + luck
data = pd.DataFrame({"schooling": schooling, "course": course, "skills": skills, "pay": pay})

graph = cg.Graph("schooling -> {course skills pay}; course -> {skills pay}; skills -> pay")
estimand = cg.identify(graph, "course", "pay", through="skills")
effect = cg.estimate(estimand, data)
print(estimand.explain(), effect, cg.refute(effect), cg.sensitivity(effect), sep="\n\n")
