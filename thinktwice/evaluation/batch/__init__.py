"""Answer a file or an iterable of unlabelled inputs, as a job that can be resumed.

`runner.run_batch` builds the programs (`programs`), reads the rows (`inputs`), and lets a `job.Job`
answer each distinct input once. `store` keeps the answers, and `result` joins them to the rows.
"""
