"""The size of the largest integer that can be printed and stored.

This is separate from `values` so that sandbox workers do not import pydantic.
"""

MAX_DIGITS = 4000  # str() and json reject an integer with more than 4,300 digits.
INTEGER_BOUND = 10**MAX_DIGITS
