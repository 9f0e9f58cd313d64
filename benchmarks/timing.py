"""How every benchmark takes a time. The peers' environments import this too."""

import time


def timed(job, budget=3.0, most=15, clock=time.process_time):
    """The least CPU seconds of several runs, as many as fit the budget, and the job's result."""
    times = []
    while len(times) < most and (sum(times) < budget or (len(times) < 2 and times[0] < 20)):
        start = clock()
        result = job()
        times.append(clock() - start)
    return min(times), result
