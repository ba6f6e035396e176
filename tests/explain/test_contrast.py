"""A race that fails left alone, every time."""


def test_a_write_that_the_failure_comes_before_is_found_by_letting_it_go_first(project):
    source = """
        import sys, threading

        sys.setswitchinterval(100)  # so that the woken thread never gets in by itself

        def test_it():
            state, waits, wake = {}, threading.Event(), threading.Condition()

            def work():
                with wake:
                    waits.set()
                    wake.wait()
                    state["done"] = True

            threading.Thread(target=work).start()
            waits.wait()
            with wake:
                wake.notify()
            with wake:
                assert "done" in state
    """
    finding = project.run(source, "--race-trials=5", "--race-stop-after=1").finding
    steps = [step["text"] for step in finding["order"]]
    assert {'assert "done" in state', 'state["done"] = True'} <= set(steps)
    assert finding["replay"]["failures"] == finding["replay"]["trials"]
