"""Stock DSPy, as programs for `thinktwice eval --method benchmarks/stock.py:NAME`."""

import dspy


def chain_of_thought(signature):
    return dspy.ChainOfThought(signature, temperature=0, max_tokens=1024)


class Majority(dspy.Module):
    """`ChainOfThought` with `n` samples and `dspy.majority`, as DSPy's documentation pairs them."""

    def __init__(self, signature, samples=8):
        super().__init__()
        self.predict = dspy.ChainOfThought(signature, n=samples, temperature=0.7, max_tokens=1024)

    def forward(self, question):
        # The default `normalize` accepts only strings.
        return dspy.majority(self.predict(question=question), normalize=str, field="answer")
