"""ck.dist.data_parallel, against value_and_grad of the ranks' mean loss."""

import dataclasses
import warnings
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from cukern import dist
from cukern._cuda import graphs, runtime
from cukern._dist import buckets
from tests.dist import checks, ranks
from tests.dist.launch import mpirun
from tests.dist.test_workspace import hold_up_stream
from tests.helpers import training
from tests.helpers.corruptions import assert_caught
from tests.helpers.support import BF16, F16, F32, F64, bits, each, floats, normal, same, seeds, shapes, share


def mean_of(terms):
    """In rank order, with 16-bit floats in float32, and rounded once."""
    dtype = terms[0].dtype
    total = checks.sum_of([x.astype(F64 if dtype == F64 else F32) for x in terms])
    return (total / total.dtype.type(len(terms))).astype(dtype)


@share(0.3)
@given(
    layouts=st.lists(st.tuples(floats, shapes(max_rank=3, limit=60)), min_size=1, max_size=6),
    size=st.integers(2, 4),
    bucket_bytes=st.sampled_from([1, 100, 2**20]),
    seed=seeds,
    data=st.data(),
)
def test_gradients_are_the_mean_of_the_ranks_own(place, layouts, size, bucket_bytes, seed, data):
    """Each rank uses its own choice of the parameters, in its own order, and some twice."""
    params = [place.put(normal((seed, i), *layout)) for i, layout in enumerate(layouts)]
    uses = [data.draw(st.lists(st.integers(0, len(params) - 1), max_size=7)) for _ in range(size)]

    def loss(params, rank):
        return sum((ck.sum(ck.astype(ck.sin(params[i] * (rank + 1)), F32)) for i in uses[rank]), 0.0)

    own = [ck.value_and_grad(loss)(params, rank) for rank in range(size)]
    results = dist.run_local(
        lambda group: dist.data_parallel(loss, group, bucket_bytes=bucket_bytes)(params, group.rank), size
    )
    for value, gradients in results:
        assert value.item() == pytest.approx(np.mean([float(ck.asnumpy(each)) for each, _ in own]), rel=1e-6, abs=1e-6)
        for i, gradient in enumerate(gradients):
            same(gradient, mean_of([ck.asnumpy(each[i]) for _, each in own]))
            assert gradient.flags.c_contiguous


@dataclasses.dataclass
class Layer:
    weight: object
    bias: object


def small_network(group, put):
    """With a tied, an unused and a checkpointed parameter, aux, two arguments, and dicts in different orders."""
    layers = [Layer(put(normal(i, F64, (5, 5))), put(normal(9 + i, F64, (5,)))) for i in range(2)]
    params = {"table": put(normal(5, F64, (7, 5))), "layers": layers, "unused": put(np.ones(3, BF16))}
    params, gain = dict(reversed(params.items())) if group.rank % 2 else params, put(np.array(0.5))
    ids = put(np.arange(4 * group.size).reshape(-1, 4) % 7)

    def loss(params, ids, gain):
        x = ck.embedding(ids, params["table"])
        for layer in params["layers"]:
            x = ck.checkpoint(lambda x, layer: ck.tanh(ck.linear(x, layer.weight, layer.bias)) * ids[..., None])(
                x, layer
            )
        logits = ck.linear(x * gain, params["table"])
        return ck.cross_entropy(logits, ids), {"logits": logits}

    (whole, aux), expected = ck.value_and_grad(loss, (0, 2), has_aux=True)(params, ids, gain)
    both = dist.data_parallel(loss, group, (0, 2), has_aux=True, bucket_bytes=200)
    for call in (both, ck.capture(both)):
        (value, own_aux), gradients = call(params, ids[group.rank], gain)
        assert list(gradients[0]) == list(params)
        wanted = whole, aux["logits"][group.rank], expected
        for result, truth in zip(*map(ck.tree.leaves, [(value, own_aux, gradients), wanted]), strict=True):
            ck.testing.assert_close(result, truth, rtol=1e-11, atol=1e-11)
        assert len(set(group._exchange("the test", (bits(value), bits(gradients[0]["table"]))))) == 1


@each("size", [1, 2, 3])
def test_a_small_network(place, size):
    dist.run_local(lambda group: small_network(group, place.put), size)


def test_buckets_leave_while_the_backward_pass_goes_on():
    events, start = [], buckets.Averager.start

    def noting(layer):
        f = ck.custom_vjp(lambda x: x + 0)
        f.defvjp(lambda x: (x + 0, None), lambda _, dy: events.append(f"layer {layer}") or (dy,))
        return f

    def loss(params, rank):
        x = np.ones(2)
        for layer in ("c", "a", "b"):  # not the order of the tree
            x = x * params[layer]
            x = x if rank else noting(layer)(x)
        return ck.sum(x)

    def spy(averager, bucket):
        if averager._group.rank == 0:
            events.append(bucket.size)
        start(averager, bucket)

    params = {name: np.ones(2) for name in "abcd"}
    with mock.patch.object(buckets.Averager, "start", spy):
        dist.run_local(lambda group: dist.data_parallel(loss, group, bucket_bytes=16)(params, group.rank), 2)
    assert events == [1, "layer b", 2, "layer a", 2, "layer c", 2, 2]


def overlapping():
    """The first bucket's average is over while the GPU is still held up in the rest of the backward pass."""
    (group, put), marks, fork = ranks.start("gpu"), {}, buckets._fork

    def marking_fork(group, device, bucket):
        fork(group, device, bucket)
        with buckets._second_stream(device, runtime.current_stream()):
            marks[bucket.size] = runtime.mark(device)

    def slow_backward(_, dy):
        hold_up_stream(0.3)
        graphs.outside(lambda: marks.update(backward=runtime.mark(group._device)))
        return (dy,)

    buckets._fork, slow = marking_fork, ck.custom_vjp(lambda x: ck.add(x, 0))
    slow.defvjp(lambda x: (ck.add(x, 0), None), slow_backward)
    params = [put(np.ones(4, F32)), put(np.ones(8, F32))]
    both = dist.data_parallel(lambda p: ck.sum(slow(p[0])) * ck.sum(p[1]), group, bucket_bytes=1)
    with ck.checks(False):
        for call in (both, ck.capture(both)):
            call(params)  # loads the kernels, which would wait for the GPU
            group.synchronize()
            _, gradients = call(params)
            marks[8].synchronize()
            print("still computing:", not marks["backward"].done)
            same(gradients[0], np.full(4, 8), F32)


@pytest.mark.gpu
@pytest.mark.mpi
def test_a_bucket_is_reduced_while_later_gradients_compute():
    assert mpirun(overlapping, 2).printed == ["still computing: True\n" * 2] * 2


def test_float16_gradients_do_not_overflow_in_the_sum(place):
    def rank(group):
        return dist.data_parallel(lambda w: ck.sum(w * 60000), group)(place.put(np.zeros(3, F16)))[1]

    same(dist.run_local(rank, 3)[0], np.full(3, 60000), F16)


def test_gradients_start_on_16_bytes_and_share_no_memory(place):
    params = [place.put(np.ones(n, BF16)) for n in (3, 3, 1, 9)]
    _, gradients = dist.run_local(lambda group: dist.data_parallel(lambda p: ck.sum(p[0] + p[1]), group)(params), 2)[0]
    assert not ck._dispatch.placement.overlaps(gradients)
    assert [ck._dispatch.placement.address(x) % 16 for x in gradients] == [0] * 4


@each("captured", [False, True])
def test_ranks_that_start_from_different_parameters_are_warned(place, captured):
    def rank(group):
        w = place.put(np.full(3, 1.0 + group.rank))
        call = dist.data_parallel(ck.sum, group)
        return (ck.capture(lambda: call(w)) if captured else lambda: call(w))()[0].item()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert dist.run_local(rank, 2) == [4.5] * 2
    assert ["start from different parameters" in str(each.message) for each in caught] == [True] * 2


def test_a_checkpoint_that_differs_on_one_rank_spoils_every_ranks_gradient(device):
    def rank(group):
        noise = iter([1.0, 1.0 + group.rank])
        block = ck.checkpoint(lambda w: w * device.put(np.full(2, next(noise))))
        with ck.checks(False):
            return dist.data_parallel(lambda w: ck.sum(block(w)), group)(device.put(np.ones(2)))[1]

    assert np.isnan(list(map(ck.asnumpy, dist.run_local(rank, 2)))).all()


@each(
    ("odd", "error", "message"),
    [
        ({"w": np.ones(3)}, ValueError, r"disagree on the shape of args\[0\]\['w'\]"),
        ({"v": np.ones(2)}, ValueError, "disagree on the name of array 0"),
        ({"w": np.ones(2, np.int32)}, TypeError, "has dtype int32"),
    ],
)
def test_bad_parameters_raise_on_every_rank_and_leave_the_group_usable(odd, error, message):
    def rank(group):
        both = dist.data_parallel(lambda p: sum(map(ck.sum, p.values())), group)
        with pytest.raises(error, match=message):
            both(odd if group.rank else {"w": np.ones(2)})
        return both({"w": np.ones(2)})[0]

    assert dist.run_local(rank, 2) == [2, 2]


def test_an_error_before_a_collective_in_the_loss_reaches_every_rank():
    def rank(group):
        def loss(w):
            return dist.all_reduce(ck.sum(w, axis=3 * group.rank), group)

        with pytest.raises(dist.GroupError, match="rank 1 gave data_parallel a bad argument: axis is 3"):
            dist.data_parallel(loss, group)(np.ones(2))

    dist.run_local(rank, 2)


def test_bad_arguments():
    with pytest.raises(TypeError, match="group must come from"):
        dist.data_parallel(ck.sum, None)
    with pytest.raises(ValueError, match="bucket_bytes must be at least 1"):
        dist.run_local(lambda group: dist.data_parallel(ck.sum, group, bucket_bytes=0), 1)


def train_gpt(group, device, captured, *, steps, width, context, averaged=True):
    """The losses and the trained weights. With no group, one rank takes the whole batch."""
    config = training.gpt2(width=width, heads=2, layers=2, context=context)
    model = ck.models.from_config(config, dtype=F32, device=device)
    optimizer, data = training.adamw(model), training.batches(steps, batch=4, context=context)
    both = ck.value_and_grad(model.loss)
    if group:
        both = dist.data_parallel(model.loss, group, bucket_bytes=16 * width**2) if averaged else both
        data = np.split(data, group.size, 2)[group.rank].copy()

    def step(ids, targets):
        loss, grads = both(model.params, ids, targets)
        ck.optim.clip_grad_norm(grads, training.MAX_NORM)
        optimizer.step(grads)
        return loss

    step, losses = ck.capture(step) if captured else step, []
    data = data if device == "cpu" else ck._cuda.libraries.cupy().asarray(data)
    with ck.checks(False):
        for (ids, targets), optimizer.lr in zip(data, training.schedule(steps, 0.01), strict=True):
            losses.append(step(ids, targets))
    if group:
        group.synchronize()
    return np.array([loss.item() for loss in losses]), training.bits(model)


def trains_as_one_rank(group, place):
    device = "cpu" if place == "numpy" else "cuda"
    sizes = (
        {"steps": 4, "width": 16, "context": 8} if place == "emulator" else {"steps": 30, "width": 64, "context": 32}
    )
    alone, _ = train_gpt(None, device, False, **sizes)
    for captured in [False] if place == "numpy" else [False, True]:
        losses, weights = train_gpt(group, device, captured, **sizes)
        np.testing.assert_allclose(losses, alone, rtol=2e-3)
        assert losses[-1] < losses[0] - 0.1
        assert all(theirs == weights for theirs in group._exchange("the test", weights))


def test_two_threads_train_a_gpt_as_one_rank_with_the_doubled_batch_does(place):
    dist.run_local(lambda group: trains_as_one_rank(group, ranks.place_of(place)), 2, timeout=300)


def test_ranks_that_do_not_average_would_be_caught():
    sizes = {"steps": 30, "width": 64, "context": 32}
    alone, _ = train_gpt(None, "cpu", False, **sizes)
    right, wrong = (
        np.mean(dist.run_local(lambda group, on=on: train_gpt(group, "cpu", False, **sizes, averaged=on)[0], 2), 0)
        for on in (True, False)
    )
    assert_caught(lambda results: np.testing.assert_allclose(results[0], alone, rtol=2e-3), [right], [wrong])


def process(place):
    group, put = ranks.start(place, timeout=200)
    small_network(group, put)
    trains_as_one_rank(group, place)
    print("done")


@pytest.mark.mpi
def test_two_processes_train_a_gpt_as_one_rank_with_the_doubled_batch_does(place):
    assert mpirun(process, 2, ranks.place_of(place), timeout=240).printed == ["done\n"] * 2


def process_of_three():
    group, put = ranks.start("emulator")
    gradient = dist.data_parallel(lambda w: ck.sum(w * 255), group)(put(np.zeros(8, BF16)))[1]
    print(set(gradient.tolist()))


@pytest.mark.mpi
@pytest.mark.emulator
def test_a_third_is_not_rounded_to_bfloat16():
    assert mpirun(process_of_three, 3).printed == ["{255.0}\n"] * 3
