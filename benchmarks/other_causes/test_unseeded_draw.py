"""No race at all: the test draws from an unseeded generator and fails on about one run in thirty.

It starts a thread, so it looks concurrent. The right cause is the generator's state.

Source: the randomness class in Gruber et al. (ICST 2021)
Cause: random_seed
"""

import random
import threading


def run(generator):
    shards = [[], []]

    def deal():
        for item in range(6):
            shards[generator.randrange(2)].append(item)

    dealer = threading.Thread(target=deal)
    dealer.start()
    dealer.join()
    assert all(shards)


def test_racy():
    run(random)


def test_fixed():
    run(random.Random(1))
