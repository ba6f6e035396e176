"""Makes a rank feel like pytest: its fixtures, its seeds, and a word on what it lacks.

A fixture that needs `rank` isn't run in pytest: `sending` gives it a value that says how to run
it, and `running` does so in each rank. `request` and its like stay in pytest, which answers for
them through `remote`. `watching` sees what the fixtures seed and patch. To carry another setting
into the ranks, add it to `processes/carrying/switches.py`.
"""
