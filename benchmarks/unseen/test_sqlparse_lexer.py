"""A singleton is published before it has been set up.

The first parse stores the default lexer in its class and only then gives it its
patterns and keywords. A second thread can take it in between, and then fails or
misreads its statement.

Source: andialbrecht/sqlparse#730
Racy: sqlparse==0.4.4
Fixed: sqlparse==0.5.0
Window: lexer.py: if cls._default_intance is None:
Window: lexer.py: cls._default_intance = cls()
Window: lexer.py: cls._default_intance.default_initialization()
Window: lexer.py: return cls._default_intance
Window: lexer.py: self.clear()
Window: lexer.py: self._SQL_REGEX = [
Window: lexer.py: self._keywords = []
Window: lexer.py: self.set_SQL_REGEX(keywords.SQL_REGEX)
Window: lexer.py: self.add_keywords(keywords.KEYWORDS_COMMON)
Window: lexer.py: self._keywords.append(keywords)
Window: lexer.py: for rexmatch, action in self._SQL_REGEX:
Window: lexer.py: for kwdict in self._keywords:
Forced by: holding the first thread before `default_initialization` while the second parses.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlparse
from sqlparse.lexer import Lexer


@pytest.fixture(autouse=True)
def no_lexer_yet(monkeypatch):
    Lexer().default_initialization()  # fills the re module's cache
    for spelling in ("_default_intance", "_default_instance"):
        monkeypatch.setattr(Lexer, spelling, None, raising=False)


def kind(sql):
    return sqlparse.parse(sql)[0].get_type()


def run():
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(kind, ["select 1", "delete from jobs"])) == ["SELECT", "DELETE"]


def test_racy():
    run()


def test_fixed():
    run()
