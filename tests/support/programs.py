"""Races of the usual kinds, modelled for the simulator."""

from simulator import join, read, release, signal, sleep, start, take, wait, write


def together(*workers, check=None):
    def main():
        threads = []
        for worker in workers:
            threads.append((yield start(worker)))
        for thread in threads:
            yield join(thread)
        if check:
            yield from check()

    return main


def late_store(joined=False):
    def store():
        yield write("other", 1)
        yield write("value", 1)

    def main():
        thread = yield start(store)
        yield join(thread) if joined else sleep(0.02)
        assert (yield read("value"))

    return main


def lost_update():
    def add():
        count = yield read("count")
        yield write("count", (count or 0) + 1)

    def check():
        assert (yield read("count")) == 2

    return together(add, add, check=check)


def two_locked_stages():
    def publish():
        for part in ("index", "sum"):
            yield take(f"{part} lock")
            yield write(part, 2)
            yield release(f"{part} lock")

    def look():
        seen = []
        for part in ("index", "sum"):
            yield take(f"{part} lock")
            seen.append((yield read(part)))
            yield release(f"{part} lock")
        assert seen != [2, None]

    return together(*[publish] * 8, look)


def inverted_locks():
    def forward():
        yield from nested("a", "b")

    def backward():
        yield from nested("b", "a")

    return together(forward, backward)


def nested(outer, inner):
    yield take(outer)
    yield take(inner)
    yield release(inner)
    yield release(outer)


def relink():
    """It takes two orders at once: both miss the file, and one reads while the other remakes it."""

    def load():
        if not (yield read("/link")):
            yield take("lock")
            yield write("/link", None)
            yield write("/link", "blob")
            yield release("lock")
        assert (yield read("/link"))

    return together(load, load)


def ready_too_early():
    def serve():
        yield signal("ready")
        yield write("native handler", 1)

    def main():
        thread = yield start(serve)
        yield wait("ready")
        assert (yield read("native handler"))
        yield join(thread)

    return main


def native_lost_update():
    def add():
        count = yield read("native count")
        yield write("native count", (count or 0) + 1)

    def check():
        assert (yield read("native count")) == 2

    return together(add, add, check=check)


def both_pass_the_check():
    def claim():
        for step in range(6):
            yield write(f"native step {step}", 1)
        if not (yield read("native owner")):
            yield write("native owner", 1)
            yield write("native claims", ((yield read("native claims")) or 0) + 1)

    def check():
        assert (yield read("native claims")) == 1

    return together(claim, claim, check=check)


def sends_again():
    """A request whose reply is late is sent once more, and so is served twice."""

    def serve():
        yield read("unrelated")
        yield signal("replied")

    def main():
        thread = yield start(serve)
        while True:
            yield write("/requests", ((yield read("/requests")) or 0) + 1)
            if (yield wait("replied", 0.3)):
                break
        yield join(thread)
        assert (yield read("/requests")) == 1

    return main


def swept_while_in_use():
    def sweep():
        yield sleep(0.4)
        yield write("native entry", None)

    def use():
        yield write("native entry", 1)
        assert (yield read("native entry"))

    return together(sweep, use)


def three_orders(part="part"):
    """Each of two readers must fall between a different pair of the writer's steps."""

    def publish():
        for version in (1, 2, 3):
            yield write(f"{part} {version}", 1)

    def first():
        yield write("first saw", [(yield read(f"{part} 1")), (yield read(f"{part} 2"))])

    def second():
        yield write("second saw", [(yield read(f"{part} 2")), (yield read(f"{part} 3"))])

    def check():
        assert [(yield read("first saw")), (yield read("second saw"))] != [[1, None]] * 2

    return together(publish, first, second, check=check)


ALL = [
    late_store,
    lost_update,
    two_locked_stages,
    inverted_locks,
    relink,
    ready_too_early,
    native_lost_update,
    both_pass_the_check,
    sends_again,
    swept_while_in_use,
    three_orders,
]
