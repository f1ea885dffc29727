"""A real model answers a batch of chat prompts."""

import pytest

import cukern as ck
from tests.helpers.models import SMOL, require_model

ANSWERS = {
    "What is the capital of France?": "Paris",
    "Which planet is known as the Red Planet? Answer briefly.": "Mars",
    "Name the capital of Japan.": "Tokyo",
}


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_smollm2_answers(quantize):
    transformers = pytest.importorskip("transformers", minversion="5")
    require_model(SMOL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    model = ck.models.load(SMOL, dtype="bfloat16", quantize=quantize)
    chats = [[{"role": "user", "content": question}] for question in ANSWERS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    for ids, row, answer in zip(prompts, model.generate(prompts, 8), ANSWERS.values(), strict=True):
        assert answer in tokenizer.decode(row[len(ids) :].tolist())
