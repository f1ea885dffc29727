"""transformers' models give the same with "cukern" as with its own attention."""

import copy
import functools

import pytest

from cukern._base import call_log
from cukern._dispatch import plans
from tests.helpers.tensors import CPU, CUDA, CUDA_BFLOAT16, EMULATED, everywhere, on

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from cukern._torch import models, ops  # noqa: E402
from cukern._torch.compact_mask import same_sequence  # noqa: E402
from cukern.torch import register  # noqa: E402
from cukern.torch import scaled_dot_product_attention as sdpa  # noqa: E402
from tests.emulator import dry_hopper  # noqa: E402

needs_version_5 = pytest.mark.skipif(transformers.__version__ < "5", reason="in transformers 4 it attends by itself")
needs_t5 = pytest.mark.skipif(
    not getattr(transformers.T5PreTrainedModel, "_supports_sdpa", False), reason="in this version it attends by itself"
)
TOKENS = 12
SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
DECODER = SMALL | {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
CONFIGS = {
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 4},
    "gemma2": DECODER | {"sliding_window": 4, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "bert": SMALL | {"intermediate_size": 32, "initializer_range": 0.2},
    "bloom": SMALL | {"initializer_range": 0.2},
    "gpt2": SMALL | {"initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 2},
    "t5": SMALL | {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    # Every token goes to both experts, so that rounding cannot change its route.
    "gpt_oss": DECODER
    | {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"},
}
MAKERS = {"bert": "AutoModelForMaskedLM", "t5": "AutoModelForSeq2SeqLM"}


def build(name, attention="eager", **changes):
    register()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name] | changes)
    maker = getattr(transformers, MAKERS.get(name, "AutoModelForCausalLM"))
    return maker.from_config(config, attn_implementation=attention).eval()


def using(attention, model, target):
    model = copy.deepcopy(model).to(*target)
    for module in model.modules():  # T5's stacks have copies of the config
        if hasattr(module, "config"):
            module.config._attn_implementation = attention
    return model


def batch(target, padding=None):
    ids = torch.randint(3, 50, (3, TOKENS), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(TOKENS) < torch.tensor([[TOKENS], [7], [2]])).long()
    masks = {"right": mask, "left": mask.flip(1), "ones": torch.ones_like(mask)}
    inputs = {"input_ids": ids} | ({"attention_mask": masks[padding]} if padding else {})
    return {name: x.to(target.device) for name, x in inputs.items()}


def logits_and_gradients(model, inputs):
    logits = model(**inputs).logits.float()
    mask = inputs.get("attention_mask")
    if torch.is_tensor(mask) and mask.ndim == 2:
        logits = logits[mask.bool()]  # "eager" and "sdpa" disagree on padding that sees no key
    gradients = torch.autograd.grad(logits.logsumexp(-1).sum(), list(model.parameters()))
    return [logits], [x.float() for x in gradients]


def rms(x):
    return x.square().mean(-1).sqrt()


def assert_as_good(got, theirs, exact, dtype, are_gradients=False):
    """For lists of tensors. In float32 they are the same up to rounding. In bfloat16 about as far from float32."""
    __tracebackhide__ = True
    x, y, z = (torch.cat([part.flatten() for part in parts]) for parts in (got, theirs, exact))
    assert (x - z).norm() <= max(2 * (y - z).norm(), 1e-5 * z.norm())
    typical = rms(z)  # for a floor, since some gradients are 0 but for rounding
    for x, y, z in zip(got, theirs, exact, strict=True):
        if dtype == torch.float32:
            is_good = rms(x - z) <= 1e-4 * (rms(z) + typical / 100)
        elif are_gradients:  # a row of a weight's gradient has too few independent errors to be judged alone
            is_good = rms((x - z).flatten()) <= 4 * rms((y - z).flatten()) + torch.finfo(dtype).eps * typical
        else:
            is_good = rms(x - z) <= 4 * torch.maximum(rms(y - z), (y - z).norm() / z.norm() * rms(z))
        assert is_good.all()


def compare(model, target, inputs, reference="sdpa", wrap=lambda model: model, their_inputs=None):
    got = logits_and_gradients(wrap(using("cukern", model, target)), inputs)
    by_dtype = {
        dtype: logits_and_gradients(using(reference, model, target._replace(dtype=dtype)), their_inputs or inputs)
        for dtype in {target.dtype, torch.float32}
    }
    theirs, exact = by_dtype[target.dtype], by_dtype[torch.float32]
    for *each, are_gradients in zip(got, theirs, exact, (False, True), strict=True):
        assert_as_good(*each, target.dtype, are_gradients)


@pytest.fixture
def calls(monkeypatch):
    """What reaches the op: the heads of k, the mask's shape, the offsets and the window."""
    seen = set()

    def spy(signature, inputs, scalars, real=ops.call):
        (_, k, _, bias, mask, offsets, _, _), (_, _, left, right, _) = inputs, scalars
        shapes = [tuple(x.shape) for x in (bias, mask) if x is not None]
        seen.add((k.shape[1], *shapes, *([] if offsets is None else [tuple(offsets.tolist())]), left, right))
        return real(signature, inputs, scalars)

    monkeypatch.setattr(ops, "call", spy)
    monkeypatch.setattr(plans, "cache", type(plans.cache)())  # a call that has a plan goes straight to it
    return seen


@everywhere
@pytest.mark.parametrize("padding", [None, "ones", "left", "right"])
@pytest.mark.parametrize(
    ("name", "reference", "kv_heads", "windows"),
    [
        ("llama", "sdpa", 2, [(None, 0)]),
        ("mistral", "sdpa", 2, [(3, 0)]),
        ("gemma2", "eager", 2, [(3, 0), (None, 0)]),  # "sdpa" has no softcap
        pytest.param("bert", "sdpa", 4, [(None, None)], marks=needs_version_5),
    ],
)
def test_logits_and_gradients_with_no_quadratic_mask(target, name, reference, kv_heads, windows, padding, calls):
    compare(build(name), target, batch(target, padding), reference)
    masks = [(3, 1, 1, TOKENS)] if padding in ("left", "right") else []
    assert calls == {(kv_heads, *masks, *window) for window in windows}


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.0003), (torch.bfloat16, 1.15)])
def test_the_comparison_fails_wrong_results(dtype, factor):
    model, inputs = build("llama"), batch(CPU)
    logits, gradients = zip(
        *(
            logits_and_gradients(using(attention, model, CPU._replace(dtype=each)), inputs)
            for attention, each in (("cukern", dtype), ("sdpa", dtype), ("sdpa", torch.float32))
        ),
        strict=True,
    )
    names, sizes = [name for name, _ in model.named_parameters()], [x.norm() for x in gradients[2]]
    keys, smallest = names.index("model.layers.1.self_attn.k_proj.weight"), sizes.index(min(sizes))
    for results, i, region, by in [
        (logits, 0, (1, slice(4, 6)), factor),
        (logits, 0, (-1, -1, slice(-8, None)), 0),
        (gradients, keys, (slice(8), slice(8, 24)), factor**3),
        (gradients, keys, -1, 0),
        (gradients, smallest, ..., factor**2),
    ]:
        check = functools.partial(assert_as_good, dtype=dtype, are_gradients=results is gradients)
        check(*results)
        wrong = [x.detach().clone() for x in results[0]]
        wrong[i][region] *= by
        with pytest.raises(AssertionError):
            check(wrong, *results[1:])


def packed(target):
    positions = torch.tensor([[*range(5), *range(7)], [*range(TOKENS)], [0, *range(9), 0, 1]], device=target.device)
    return batch(target) | {"position_ids": positions, "use_cache": False}


OFFSETS = (0, 5, 12, 24, 25, 34, 36)


@everywhere
@pytest.mark.parametrize(("name", "left"), [("llama", None), ("mistral", 3)])
def test_packed_sequences(target, name, left, calls):
    compare(build(name), target, packed(target))
    assert calls == {(2, OFFSETS, left, 0)}


@everywhere
def test_sequences_packed_by_offsets_alone(target):
    offsets = torch.tensor(OFFSETS, dtype=torch.int32, device=target.device)
    inputs = batch(target) | {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    inputs |= {"position_ids": packed(target)["position_ids"], "use_cache": True}  # a cache hides them from the mask
    compare(build("llama"), target, inputs, their_inputs=packed(target))


@on(CPU, CUDA)
@pytest.mark.parametrize("is_float", [False, True])
def test_a_mask_of_ones_own_is_not_made_causal(target, is_float):
    mask = torch.rand(3, 1, TOKENS, TOKENS, generator=torch.Generator().manual_seed(0)).to(target.device)
    compare(build("llama"), target, batch(target) | {"attention_mask": mask if is_float else mask < 0.6})


@on(CPU)
def test_a_model_that_attends_by_itself_gets_the_eager_mask(target):
    compare(build("bloom"), target, batch(target, "left"), "eager")


@everywhere
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("name", "padding"), [("llama", "left"), ("llama", "ones"), ("gemma2", "left"), ("gpt_oss", "left")]
)
def test_generation(target, name, padding, cache):
    def scores(attention, dtype):
        result = using(attention, model, target._replace(dtype=dtype)).generate(
            **batch(target, padding),
            max_new_tokens=4,
            cache_implementation=cache,
            disable_compile=True,
            prefix_allowed_tokens_fn=lambda row, ids: [3 + row + len(ids)],  # so that rounding cannot part the runs
            output_logits=True,
            return_dict_in_generate=True,
        )
        return result.logits

    model = build(name)
    theirs = {dtype: scores("eager", dtype) for dtype in {target.dtype, torch.float32}}
    assert_as_good(scores("cukern", target.dtype), theirs[target.dtype], theirs[torch.float32], target.dtype)


@on(CPU, CUDA)
@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_prompt_in_pieces(target, name, is_static):
    model, inputs = build(name), batch(target, "left")
    ours, ids, mask = using("cukern", model, target), inputs["input_ids"], inputs["attention_mask"]
    cache = (transformers.StaticCache if is_static else transformers.DynamicCache)(
        config=ours.config, **{"max_cache_len": 20} if is_static else {}
    )
    with torch.no_grad():
        pieces = [
            ours(ids[:, start:stop], mask[:, :stop], past_key_values=cache).logits
            for start, stop in [(0, 2), (2, 7), (7, 8), (8, TOKENS)]
        ]
        torch.testing.assert_close(torch.cat(pieces, 1), using("sdpa", model, target)(**inputs).logits)


@on(CPU, CUDA_BFLOAT16)
def test_compiled(target):
    compiler = functools.partial(torch.compile, fullgraph=True, backend=target.compiler)
    model = build("mistral", num_hidden_layers=1)
    compare(model, target, batch(target, "left") | {"use_cache": False}, wrap=compiler)


@needs_version_5
@pytest.mark.parametrize("padding", [None, "ones", "right"])
@pytest.mark.parametrize("name", ["bert", "gpt2", "t5"])
def test_no_more_values_are_read_back_than_with_sdpa(name, padding):
    """On a GPU, each read would wait for it."""

    def reads(attention):
        config = transformers.AutoConfig.for_model(name, **SMALL)
        try:
            model = transformers.AutoModel.from_config(config, attn_implementation=attention).eval()
        except ValueError:
            pytest.skip(f'this version of transformers has no "{attention}" for {name}')
        with torch.no_grad(), torch.autograd.profiler.profile() as profile:
            model(**inputs)
        return sum(event.name in ("aten::item", "aten::nonzero") for event in profile.function_events)

    register()
    inputs = batch(CPU, padding)
    if name == "t5":
        inputs["decoder_input_ids"] = inputs["input_ids"]
    assert reads("cukern") <= reads("sdpa")


DROPOUT_SETTINGS = {  # the attention's, and the others
    "bert": ("attention_probs_dropout_prob", ["hidden_dropout_prob"]),
    "gpt2": ("attn_pdrop", ["resid_pdrop", "embd_pdrop"]),
    "t5": ("dropout_rate", []),
    "gpt_oss": ("attention_dropout", []),
}
trainable = pytest.mark.parametrize(
    "name", [pytest.param("bert", marks=needs_version_5), "gpt2", pytest.param("t5", marks=needs_t5), "gpt_oss"]
)


def trained(name, rate):
    """A model in training whose only dropout is its attention's."""
    setting, others = DROPOUT_SETTINGS[name]
    model = build(name, **{setting: rate} | dict.fromkeys(others, 0.0))
    if name == "t5":  # it has one setting for all, and its attention calls no module
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
    return model.train()


def training_batch(name, target):
    inputs = batch(target, "left" if name == "gpt_oss" else "right") | {"use_cache": False}
    return inputs | ({"decoder_input_ids": inputs["input_ids"].flip(1)} if name == "t5" else {})


@on(CPU, CUDA, CUDA_BFLOAT16)
@trainable
def test_training_without_dropout_gives_eagers_logits_and_gradients(target, name, calls):
    compare(trained(name, 0.0), target, training_batch(name, target), "eager")
    assert calls


@on(CPU, EMULATED, CUDA)
def test_sinks_in_packed_sequences(target, calls):
    inputs, offsets = packed(target), torch.tensor(OFFSETS, device=target.device)
    together = same_sequence(offsets, 3, TOKENS).tril()
    masks = {"full_attention": together, "sliding_attention": together.triu(-3)}
    masks = {kind: torch.where(visible, 0.0, -torch.inf) for kind, visible in masks.items()}
    ours = inputs | {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    compare(build("gpt_oss"), target, ours, "eager", their_inputs=inputs | {"attention_mask": masks})
    assert calls


@on(CPU, CUDA)
@trainable
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")  # older versions have no other
def test_training_with_dropout_gives_eagers_results_under_the_same_masks(target, name, monkeypatch):
    def drop_as_cukern(weights, p=0.5, training=True, inplace=False):
        """Draws a seed as cukern does, and reads its mask from an attention whose values are the identity."""
        if not (p and training):
            return weights
        batches, heads, queries, keys = weights.shape
        q, k = (weights.new_zeros(batches, heads, tokens, 8) for tokens in (queries, keys))
        identity = torch.eye(keys, device=weights.device).expand(batches, heads, -1, -1)
        return weights * (sdpa(q, k, identity, dropout_p=p) != 0) / (1 - p)

    def run(attention, checkpoint=False):
        ready = using(attention, model, target)
        if checkpoint:
            ready.gradient_checkpointing_enable({"use_reentrant": False})
        torch.manual_seed(0)
        return logits_and_gradients(ready, inputs)

    model, inputs = trained(name, 0.25), training_batch(name, target)
    results = run("cukern"), run("cukern", checkpoint=True)
    monkeypatch.setattr(torch.nn.functional, "dropout", drop_as_cukern)
    expected = run("eager")
    for got in results:
        for x, y in zip(got, expected, strict=True):
            assert_as_good(x, y, y, target.dtype)
    model.eval()
    assert not torch.allclose(run("cukern")[0][0], expected[0][0], atol=0.01)
    compare(model, target, inputs, "eager")


@on(CPU, CUDA_BFLOAT16)
@trainable
def test_training_with_all_dropouts_lowers_the_loss(target, name, calls):
    model = build(name, "cukern", **{DROPOUT_SETTINGS[name][0]: 0.1}).to(*target).train()
    inputs, optimizer, losses = batch(target), torch.optim.Adam(model.parameters(), 0.02), []
    for _ in range(20):
        optimizer.zero_grad()
        loss = model(**inputs, labels=inputs["input_ids"]).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert calls
    assert losses[-1] < 0.7 * losses[0]


def assert_steps_split_the_keys(name, cache, target, monkeypatch):
    """In a step of generation after a long, padded prompt."""

    def spy(q, k, v, mask, *rest, real=models.attend, **options):
        if q.shape[2] == 1 and k.shape[2] >= ids.shape[1]:
            with call_log.recording() as log:
                real(q, k, v, mask, *rest, **options)
            assert mask is not None
            steps.append((k.shape[:2].numel(), {x.kernel: x.blocks for each in log for x in each.launches}))
        return q.new_zeros(*q.shape[:3], v.shape[3])  # the mock GPU computes nothing

    model = using("cukern", build(name), target)
    monkeypatch.setattr(models, "attend", spy)
    ids, steps = torch.full((2, 1000), 3, device=target.device), []
    mask = torch.ones_like(ids)
    mask[1, :100] = 0
    options = {"cache_implementation": cache, "disable_compile": True, "min_new_tokens": 2, "max_new_tokens": 2}
    model.generate(input_ids=ids, attention_mask=mask, **options)
    assert steps
    for kv_heads_in_batch, blocks in steps:
        assert blocks["decode_partial"] >= 4 * kv_heads_in_batch


masked_steps = pytest.mark.parametrize(
    ("name", "cache"),
    [("llama", "dynamic"), ("llama", "static"), ("gpt_oss", "dynamic"), pytest.param("t5", "dynamic", marks=needs_t5)],
)


@pytest.mark.emulator
@pytest.mark.usefixtures("cpu_as_gpu")
@masked_steps
def test_a_masked_step_splits_the_keys_on_a_mock_h100(name, cache, monkeypatch):
    with dry_hopper.activate():
        assert_steps_split_the_keys(name, cache, CPU._replace(dtype=torch.bfloat16), monkeypatch)


@on(CUDA_BFLOAT16)
@masked_steps
def test_a_masked_step_splits_the_keys(target, name, cache, monkeypatch):
    assert_steps_split_the_keys(name, cache, target, monkeypatch)


@pytest.mark.parametrize("name", ["s_aux", "sinks"])
def test_sinks_for_each_query_raise(name):
    x = torch.zeros(1, 2, 3, 8)
    with pytest.raises(NotImplementedError, match=r"Identity passes sinks of shape \(1, 2, 3, 1\)"):
        models.attention_forward(torch.nn.Identity(), x, x, x, None, **{name: x[..., :1]})


@pytest.mark.parametrize("name", ["head_mask", "indices", "block_indices", "output_attentions"])
def test_what_would_be_dropped_raises(name):
    x = torch.zeros(1, 2, 3, 8)
    with pytest.raises(NotImplementedError, match=f"Identity passes {name}"):
        models.attention_forward(torch.nn.Identity(), x, x, x, None, **{name: torch.ones(2)})


@on(CPU, CUDA)
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("queries", [1, 3, 5])
def test_a_layer_with_a_position_bias_and_no_mask(target, queries, is_causal):
    q, k, v, bias = target.normal((2, 2, queries, 8), (2, 2, 5, 8), (2, 2, 5, 8), (1, 2, queries, 5))
    got, _ = models.attention_forward(None, q, k, v, None, position_bias=bias, is_causal=is_causal)
    if is_causal and queries > 1:
        bias = bias + torch.full_like(bias, -torch.inf).triu(1)
    expected = (q @ k.mT / 8**0.5 + bias).softmax(-1) @ v
    torch.testing.assert_close(got, expected.transpose(1, 2))
