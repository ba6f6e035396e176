"""What a reader does with the page, and sees on it."""

import json

CHECKPOINT = "test_ckpt.py::test_checkpoint[forkserver]"
RESUME = "test_ckpt.py::test_resume"
ASYNC_SAVE = "test_save.py::test_async_save[spawn]"


class Page:
    def __init__(self, browser):
        self.browser = browser

    def each(self, selector, expression="e.textContent.trim()"):
        elements = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.browser.evaluate(f"{elements}.map(e => {expression})")

    def listed(self):
        names = self.each(".test", "e.checkVisibility() && e.querySelector('.name').textContent")
        return list(filter(None, names))

    def click(self, selector):
        assert self.each(selector, "e.click()")

    def choose(self, selector, value):
        events = "['input', 'change'].map(name => e.dispatchEvent(new Event(name)))"
        assert self.each(selector, f"(e.value = {json.dumps(value)}, {events})")

    def opened(self):
        return self.each(".test[open] .name")

    def toggle(self, name):
        self.browser.evaluate(f"""new Promise(done => {{
            const test = tests.find(e => e.dataset.name === {json.dumps(name)});
            test.ontoggle = () => done();
            test.querySelector('summary').click(); }})""")

    def navigate(self, action):
        self.browser.evaluate(f"new Promise(done => {{ onpopstate = () => done(); {action}; }})")

    def reopen(self, fragment=None):
        """As a reload does, or a colleague who was sent the address."""
        fragment = fragment or self.browser.evaluate("location.hash")
        self.browser.open(self.path, fragment)

    def on_screen(self, selector):
        top = "e.getBoundingClientRect().top"
        return self.each(selector, f"{top} >= 0 && {top} < innerHeight")

    def in_sight(self, selector):
        """Whether each is on the screen, with nothing in front of its first line."""
        top = "document.elementFromPoint(r.left + 9, r.top + 4)"
        return self.each(selector, f"(r => e.contains({top}))(e.getClientRects()[0])")

    def badges(self):
        texts = "[...e.querySelectorAll('.row .badge')].map(b => b.textContent).join(', ')"
        return dict(self.each(".test", f"[e.dataset.name, {texts}]"))

    def by_filter(self):
        """List the tests under each entry of the menu."""
        listed = {}
        for value, text in self.each("#show option", "[e.value, e.textContent]")[:0:-1]:
            self.choose("#show", value)
            listed[text] = self.listed()
        self.choose("#show", "")
        return listed

    def press_tab(self, shift=False):
        key = {"key": "Tab", "windowsVirtualKeyCode": 9, "modifiers": 8 * shift}
        for kind in ("rawKeyDown", "keyUp"):
            self.browser.call("Input.dispatchKeyEvent", type=kind, **key)

    def press_with_mouse(self, selector):
        """Only a real press lets a page use the clipboard."""
        middle = "(r => [r.left + r.width / 2, r.top + r.height / 2])(e.getBoundingClientRect())"
        self.browser.evaluate(
            f"document.querySelector({json.dumps(selector)}).scrollIntoView({{block: 'center'}})"
        )
        x, y = self.each(selector, middle)[0]
        for kind in ("mousePressed", "mouseReleased"):
            self.browser.call(
                "Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1
            )

    def paste_into(self, selector):
        self.each(selector, "e.focus()")
        self.browser.call("Input.dispatchKeyEvent", type="keyDown", commands=["paste"])
        return self.each(selector, "e.value")[0]

    def resize(self, width, height=900):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.browser.call("Emulation.setDeviceMetricsOverride", **metrics)
        self.settle()

    def settle(self):
        frame = "new Promise(requestAnimationFrame)"
        self.browser.evaluate(f"{frame}.then(() => {frame})")

    def open_everything(self):
        self.browser.evaluate("""Promise.all(
            [...document.querySelectorAll('details:not([open])')].map(
                e => new Promise(done => { e.ontoggle = () => done(); e.open = true; })))""")

    def complaints(self):
        thrown = self.browser.seen("Runtime.exceptionThrown", "exceptionDetails")
        logged = self.browser.seen("Log.entryAdded", "entry")
        return thrown + [line for line in logged if line["level"] == "error"]
