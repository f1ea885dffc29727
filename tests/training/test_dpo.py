"""The example of LoRA with a DPO loss in docs/training.md, against the same loss in PyTorch."""

import doctest
from pathlib import Path

import numpy as np
import pytest

import cukern as ck
from tests.helpers.models import assert_gradient_close, device_name

PAGE = Path(__file__).parents[2] / "docs" / "training.md"


def example(device):
    """The names that it has defined by the time that it starts to train."""
    names = {"ck": ck, "np": np}
    for line in doctest.DocTestParser().get_examples(PAGE.read_text().partition("## LoRA with a DPO loss")[2]):
        if line.source.startswith("optimizer"):
            return names
        exec(line.source.replace('"cpu"', repr(device)), names)
    raise AssertionError("the example no longer trains")


def test_its_loss_and_gradients(place, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    names, rng = example(device_name(place)), np.random.default_rng(0)
    lora = ck.tree.map(lambda x: rng.normal(0, 0.2, x.shape).astype(np.float32), names["lora"])
    loss, grads = ck.value_and_grad(names["dpo"])(ck.tree.map(place.put, lora), names["ids"], names["targets"])

    names["model"].save(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float64)
    texts, lora = torch.tensor(names["texts"]), ck.tree.map(lambda x: torch.tensor(x, requires_grad=True), lora)

    def preference(changed):
        logits = torch.func.functional_call(theirs, changed, (texts,)).logits
        chosen, rejected = logits[:, 2:-1].log_softmax(-1).gather(-1, texts[:, 3:, None]).sum((1, 2))
        return chosen - rejected

    margin = preference({name: theirs.get_parameter(name) + b @ a for name, (b, a) in lora.items()}) - preference({})
    (expected := -torch.nn.functional.logsigmoid(0.1 * margin)).backward()
    assert float(loss) == pytest.approx(expected.item(), rel=1e-5)
    for name, factors in lora.items():
        for grad, factor in zip(grads[name], factors, strict=True):
            assert_gradient_close(name, grad, factor.grad.numpy(), 1e-4)
