"""Checkpoints on the NumPy path, against transformers in float32."""

import json

import numpy as np
import pytest

import cukern as ck
from benchmarks.model_shapes import LLAMA_3_2_1B
from cukern._models.config import parse
from tests.models.support import SMOL, TINY, prompt, require_smol, tiny

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# Room for the waves of TINY on both sides of the ramp, and on it.
LLAMA3["original_max_position_embeddings"] = 64
CHANGES = {
    "untied": {},
    "tied": {"tie_word_embeddings": True, "head_dim": None, "num_key_value_heads": None},
    "llama3": {"rope_scaling": LLAMA3},
    "linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
}
# "What is the capital of France?" in SmolLM2's chat template.
QUESTION = [1, 9690, 198, 2683, 359, 253, 5356, 5646, 11173, 3365, 3511, 308, 34519, 28, 7018, 411, 407, 19712, 8182, 2]
QUESTION += [198, 1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47, 2, 198, 1, 520, 9531, 198]


def assert_agree(ours, theirs, ids, count, tolerance):
    """Returns the greedy ids."""
    with torch.no_grad():
        given = torch.tensor(ids)[None]
        expected = theirs.generate(given, attention_mask=torch.ones_like(given), max_new_tokens=count, do_sample=False)
        logits = theirs(expected).logits
    np.testing.assert_allclose(ours(expected.numpy()), logits.numpy(), rtol=0, atol=tolerance)
    assert ours.generate(ids, count).tolist() == expected[0].tolist()
    return expected[0].tolist()


def test_the_whole_of_smollm2():
    require_smol()
    ours = ck.models.load(SMOL, dtype=np.float32, device="cpu")
    theirs = transformers.LlamaForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    ids = assert_agree(ours, theirs, QUESTION, 20, 2e-3)
    assert ours.config.eos_ids == (ids[-1],)


@pytest.mark.parametrize("changes", CHANGES.values(), ids=CHANGES)
def test_shards_that_transformers_saved(tmp_path, changes):
    config = TINY | changes | {"eos_token_id": None}
    source = tiny(**changes)
    theirs = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict(json.loads(json.dumps(config)))).eval()
    theirs.load_state_dict({name: torch.tensor(x) for name, x in source.params.items()}, strict=not source.config.tied)
    theirs.save_pretrained(tmp_path, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2

    ours = ck.models.load(tmp_path, device="cpu")
    assert ours.config == source.config  # though transformers rewrites the form of the rope's keys
    assert_agree(ours, theirs, prompt(ours, 40), 8, 1e-4)


def test_the_frequencies_of_llama_3():
    config = transformers.LlamaConfig.from_dict(json.loads(json.dumps(LLAMA_3_2_1B)))
    theirs = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config).inv_freq
    np.testing.assert_allclose(parse(LLAMA_3_2_1B).rope_frequencies(), theirs.numpy(), rtol=1e-6)
