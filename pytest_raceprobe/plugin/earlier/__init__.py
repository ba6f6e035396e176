"""Finds the earlier tests that bring a failure on, and what they leave behind.

`hunt` narrows the tests, and then undoes what they left, a part at a time. Each step is an
`Assignment`, which `elsewhere` gives to a fork or a new interpreter. To watch another kind of
state, add it to `state`.
"""
