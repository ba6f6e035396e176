"""All that the agent knows of any library. Each adapter is a function `install(host)`."""

# Each by its name, the module whose import it waits for, and its function. Those of every trial
# must import little, since a test may look at what its children have imported.
IN_EVERY_TRIAL = (
    ("threads", "", f"{__name__}.threads.following:install"),
    ("processes", "", f"{__name__}.processes.following:install"),
    ("torch", "torch", f"{__name__}.torch.groups:install"),
)
IN_TRACED_TRIALS = (
    ("threads", "", f"{__name__}.threads.accesses:install"),
    ("processes", "", f"{__name__}.processes.accesses:install"),
    ("files", "", f"{__name__}.files:install"),
    ("sockets", "", f"{__name__}.sockets:install"),
    ("mocks", "", f"{__name__}.mocks:install"),
    ("asyncio", "asyncio", f"{__name__}.asyncio.loops:install"),
    ("trio", "trio", f"{__name__}.trio:install"),
    ("other loops", "", f"{__name__}.other_loops:install"),
    ("numpy", "numpy", f"{__name__}.arrays:install"),
    ("torch", "torch", f"{__name__}.torch.accesses:install"),
)
IN_PROVOKED_TRIALS = (
    ("clocks", "", f"{__name__}.clocks:install"),
    ("alarms", "signal", f"{__name__}.alarms:install"),
    ("timed waits", "", f"{__name__}.timed_waits:install"),
    ("torch", "", f"{__name__}.torch.accesses:install_delays"),
)
