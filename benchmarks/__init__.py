"""Run a benchmark with `python -m benchmarks.NAME`, from the repository's root."""

NO_THINKING = {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
SMOLLM2 = "local/HuggingFaceTB/SmolLM2-1.7B-Instruct"
SIGNATURE = "question -> answer: float"
NUMERIC_METHODS = (
    "direct", "zero-shot-cot", "self-consistency", "cot-decoding", "mathprompter", "rstar", "auto"
)  # fmt: skip
