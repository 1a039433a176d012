"""CoTDecoding against `transformers` on the same model: is Δ exact, and how much faster is it?

pip install '.[local,benchmarks]'
python -m benchmarks.cot_decoding DATA_FILE agreement|speed [HUB_MODEL]
"""

import sys
import time
from statistics import fmean, median

import dspy
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import thinktwice as tt
from benchmarks import SIGNATURE
from thinktwice.evaluation import load_data

K, QUESTION_COUNT, MAX_TOKENS = 10, 5, 200


class Reference:
    def __init__(self, model_name, dtype):
        self.tokenizer = AutoTokenizer.from_pretrained(model_name)
        self.model = AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype)

    def encode_prompt(self, question):
        messages = [{"role": "user", "content": question}]
        text = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        return self.tokenizer.encode(text)

    def compute_probabilities(self, ids):
        return self.model(torch.tensor([ids])).logits[0].float().softmax(-1)

    def compute_delta(self, question, chain):
        """Return Δ for `chain.text`, from a full softmax at each token of its answer."""
        prompt = self.encode_prompt(question)
        path = self.tokenizer(chain.text, return_offsets_mapping=True)
        top = (
            self.compute_probabilities(prompt + path["input_ids"])[len(prompt) - 1 :].topk(2).values
        )
        return fmean(
            float(top[position, 0] - top[position, 1])
            for position, (start, end) in enumerate(path["offset_mapping"])
            if start < chain.span[1] and end > chain.span[0]
        )

    def decode_sequentially(self, question):
        prompt, token_count = self.encode_prompt(question), 0
        for token in self.compute_probabilities(prompt)[-1].topk(K).indices.tolist():
            start = torch.tensor([[*prompt, token]])
            path = self.model.generate(start, do_sample=False, max_new_tokens=MAX_TOKENS)
            token_count += path.shape[1] - len(prompt)
        return token_count


def measure_agreement(model_name, questions):
    reference = Reference(model_name, torch.float32)
    module = tt.CoTDecoding(SIGNATURE, K, stop_early=False, max_tokens=MAX_TOKENS)
    differences = [
        abs(chain.delta - reference.compute_delta(question, chain))
        for question in questions
        for chain in module(question=question).chains
        if chain.delta is not None
    ]
    print(f"{len(differences)} paths; |Δ - reference|: median {median(differences):.4f}, ", end="")
    print(f"mean {fmean(differences):.4f}, largest {max(differences):.4f}")


def measure_speed(model_name, questions):
    reference = Reference(model_name, torch.bfloat16)
    module = tt.CoTDecoding(SIGNATURE, K, max_tokens=MAX_TOKENS)
    dspy.settings.lm("Hello", max_tokens=1)  # excludes model loading from the timing
    thinktwice_seconds = reference_seconds = 0.0
    for question in questions:
        usage = module(question=question).spent
        start = time.perf_counter()
        token_count = reference.decode_sequentially(question)
        elapsed = time.perf_counter() - start
        thinktwice_seconds, reference_seconds = (
            thinktwice_seconds + usage.seconds,
            reference_seconds + elapsed,
        )
        print(
            f"{usage.seconds:.1f} s, {usage.completion_tokens} tokens; "
            f"{elapsed:.1f} s, {token_count} tokens"
        )
    print(
        f"CoTDecoding {thinktwice_seconds:.0f} s, transformers {reference_seconds:.0f} s: "
        f"{reference_seconds / thinktwice_seconds:.1f}x"
    )


def main(data_path, measurement, model_name="HuggingFaceTB/SmolLM2-1.7B-Instruct"):
    questions = [example.question for example in load_data(data_path).examples(QUESTION_COUNT)]
    with dspy.context(lm=tt.load_lm(f"local/{model_name}", cache=False)), torch.inference_mode():
        {"agreement": measure_agreement, "speed": measure_speed}[measurement](model_name, questions)


if __name__ == "__main__":
    main(*sys.argv[1:])
