"""Load questions and gold answers from files, benchmarks, generators and iterables.

`loading.load_data` reads records (`files`, `builtin`), maps columns to fields (`columns`), parses
each record (`record_parser`), and infers each output's type from its column (`outputs`).
"""
