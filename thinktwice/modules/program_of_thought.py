"""Program of Thoughts: Chen et al. (2211.12588).

1. The model writes a Python function that solves the problem.
2. The sandbox runs it, and its return value is the answer.
"""

import re
from dataclasses import dataclass
from typing import Any, Unpack

from thinktwice.backends import CompletionOptions
from thinktwice.core.budget import Budget, run_blocking
from thinktwice.core.chain import Chain
from thinktwice.core.result import MethodResult
from thinktwice.parsing import (
    convert_answer,
    extract_answer,
    validate_answer_type,
)
from thinktwice.reasoning import (
    BoundPredictor,
    Details,
    ModelSettings,
    TaskMethod,
)
from thinktwice.sandbox import SandboxError, run_solution
from thinktwice.signatures.task import SignatureLike

INSTRUCTIONS = "Solve the problem with a Python function. Reason in comments."
DEMOS = (
    (
        "A baker had 50 rolls. She sold 14 and packed the rest in bags of 4. "
        "How many bags did she fill?",
        "```python\n"
        "def solution():\n"
        "    # She had 50 rolls and sold 14, so the rest is the difference.\n"
        "    rolls_left = 50 - 14\n"
        "    # Each bag takes 4 rolls, so divide the rest by 4.\n"
        "    bags = rolls_left / 4\n"
        "    return bags\n"
        "```",
    ),
)
CODE_OPTIONS = CompletionOptions(prefill_text="```python", prefill_stop="```")
_CODE_BLOCK = re.compile(r"```[^\n]*\n(.*?)(?:```|\Z)", re.DOTALL)


@dataclass(frozen=True)
class ProgramDetails(Details):
    """The Python source that a chain's answer was computed by."""

    code: str


class ProgramOfThought(TaskMethod):
    """Answer a numeric question with a program, whose errors differ from a text chain's.

    A call returns a prediction with the signature's outputs and the program in `code`.

    Args:
        signature: The task, with one numeric answer field.
        budget: The limits for each call.
        config: Model settings, such as `max_tokens`.

    Example:
        ```python
        ProgramOfThought("question -> answer: float")(question="What is 6 times 3?").code
        ```
    """

    def __init__(
        self,
        signature: SignatureLike,
        *,
        budget: Budget | None = None,
        **config: Unpack[ModelSettings],
    ) -> None:
        super().__init__(signature, budget)
        validate_answer_type(self.task, "ProgramOfThought", numeric=True)
        self.predict = self.task.make_predictor("code", INSTRUCTIONS, **config)

    async def solve(self, inputs: dict[str, Any]) -> MethodResult:
        predictor = BoundPredictor(self.predict, inputs, DEMOS)
        completion = await predictor.complete(CODE_OPTIONS)
        code = extract_code(completion.text)
        text = format_code_block(code)
        chain = Chain(text, reasoning=text, trace=predictor.make_trace(text))
        chain.set_details(ProgramDetails(code))
        if completion.truncated:
            chain.error = "The program was truncated at max_tokens."
            chain.truncated = True
            return MethodResult.from_chain(chain)
        try:
            return_value = await run_blocking(run_solution, code)
        except SandboxError as error:
            chain.error = str(error)
        else:
            parse_answer = extract_answer if isinstance(return_value, str) else convert_answer
            chain.set_answer(parse_answer(return_value, self.task.answer_annotation))
            chain.outputs = {self.task.answer_field: chain.answer}
        return MethodResult.from_chain(chain)


def extract_code(text: str) -> str:
    """Return the first fenced code block in `text`, or all of `text` if it has none."""
    match = _CODE_BLOCK.search(text)
    return (match[1] if match else text).strip()


def format_code_block(code: str) -> str:
    return f"```python\n{code}\n```"
