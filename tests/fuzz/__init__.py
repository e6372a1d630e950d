"""Our own parsers under mutated input: python -m tests.fuzz [SECONDS [TARGET]]"""
