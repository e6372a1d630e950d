"""Seeded rounds of faults against a real service: python -m tests.soak [ROUNDS [FIRST_SEED]]"""
