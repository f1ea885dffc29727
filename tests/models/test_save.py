"""`model.save`: what it writes, what it leaves alone, and what is left when it fails."""

import errno
import itertools
import json
import os
import shutil

import numpy as np
import pytest

import cukern as ck
from cukern import _arrays
from cukern._models import weights
from tests.models.support import TINY, both_models, device_name, tiny, tiny_gpt2

save_file = pytest.importorskip("safetensors.numpy").save_file
CONFIG, GENERATION = "config.json", "generation_config.json"
WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
USERS = {"tokenizer.json": b"{}", "optimizer.safetensors": b"moments", "logs/run.txt": b"loss"}
CALLS = ("mkdir", "fsync", "symlink", "link", "replace", "unlink")  # between which a reader could see a change


def load(folder, **options):
    return ck.models.load(folder, device="cpu", **options)


def read(path):
    return json.loads(path.read_text())


def files(folder):
    return {str(x.relative_to(folder)): x.is_file() and x.read_bytes() for x in folder.rglob("*")}


def identity(model):
    return model.config, [x.tobytes() for x in model.params.values()]


def fill(folder, model, *, sharded):
    """A checkpoint among a user's own files."""
    model.save(folder)
    for name, content in USERS.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    if sharded:
        (folder / WHOLE).unlink()
        places = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(model.params)}
        for shard in set(places.values()):
            save_file({name: x for name, x in model.params.items() if places[name] == shard}, folder / shard)
        (folder / INDEX).write_text(json.dumps({"weight_map": places}))


@both_models
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_it_loads_with_the_same_bits(place, tmp_path, monkeypatch, make, dtype):
    monkeypatch.setattr(weights, "_PIECE_ELEMENTS", 3000)
    model, folder = make(dtype, device_name(place), eos_token_id=np.int64(7)), tmp_path / "new" / "folder"
    name, table = next(iter(model.params.items()))
    model.params[name] = ck.ascontiguousarray(table.T).T
    model.save(str(folder))
    assert set(files(folder)) == {CONFIG, WHOLE}
    assert identity(load(folder)) == (model.config, [ck.asnumpy(x).tobytes() for x in model.params.values()])


def test_the_configs_that_were_loaded_are_kept(tmp_path):
    tiny(ck.bfloat16, eos_token_id=2, task={"depth": [1, None]}).save(tmp_path)
    (tmp_path / GENERATION).write_text(json.dumps(generation := {"top_k": 5, "eos_token_id": [7, 2]}))
    load(tmp_path, dtype="float32").save(tmp_path / "copy")
    assert read(tmp_path / "copy" / GENERATION) == generation
    changes = {"dtype": "float32", "torch_dtype": "float32"}
    assert read(tmp_path / "copy" / CONFIG) == read(tmp_path / CONFIG) | changes
    assert read(tmp_path / CONFIG).items() >= (TINY | {"eos_token_id": 2, "task": {"depth": [1, None]}}).items()


def test_later_changes_to_the_dict_are_not_saved(tmp_path):
    model = tiny(rope_scaling=(scaling := {"type": "linear", "factor": 4.0}))
    scaling["factor"] = 2.0
    model.save(tmp_path)
    assert load(tmp_path).config == model.config


@pytest.mark.parametrize("eos", [None, 3])
def test_another_generation_config_stays_but_does_not_change_the_end_of_text(tmp_path, eos):
    (tmp_path / GENERATION).write_text(json.dumps({"top_k": 5, "eos_token_id": 9}))
    (model := tiny(eos_token_id=eos)).save(tmp_path)
    assert load(tmp_path).config == model.config
    assert read(tmp_path / GENERATION)["top_k"] == 5


@pytest.mark.parametrize("sharded", [False, True])
def test_saving_over_the_folder_that_was_loaded(tmp_path, monkeypatch, sharded):
    fill(tmp_path, tiny_gpt2(), sharded=sharded)
    monkeypatch.chdir(tmp_path)
    model = load(".")
    model.params["transformer.ln_f.bias"] += 1
    model.save(".")
    assert identity(load(".")) == identity(model)
    assert set(files(tmp_path)) == {CONFIG, WHOLE, "logs", *USERS}
    assert files(tmp_path).items() >= USERS.items()


def test_an_index_cannot_condemn_other_files(tmp_path):
    fill(tmp_path, tiny(), sharded=False)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": WHOLE, "b": "tokenizer.json"}}))
    tiny().save(tmp_path)
    assert set(files(tmp_path)) == {CONFIG, WHOLE, "logs", *USERS}


def test_links_are_replaced_and_not_written_through(tmp_path):
    """As in the hub's cache."""
    blobs, folder = tmp_path / "blobs", tmp_path / "snapshot"
    tiny().save(blobs)
    before = files(blobs)
    folder.mkdir()
    for name in before:
        (folder / name).symlink_to(f"../blobs/{name}")
    tiny_gpt2().save(folder)
    assert files(blobs) == before
    assert identity(load(folder)) == identity(tiny_gpt2())


def test_private_files_stay_private(tmp_path):
    tiny().save(tmp_path)
    (tmp_path / WHOLE).chmod(0o600)
    tiny_gpt2().save(tmp_path)
    assert (tmp_path / WHOLE).stat().st_mode & 0o777 == 0o600


def test_bad_input_writes_nothing(tmp_path):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "taken" / WHOLE).mkdir(parents=True)
    before, broken = files(tmp_path), tiny()
    broken.params.popitem()
    for model, folder, error, words in [
        (tiny(), None, TypeError, "folder must be a string or a path"),
        (tiny(), "", ValueError, "folder is empty"),
        (tiny(), tmp_path / "file", NotADirectoryError, "is a file"),
        (tiny(), tmp_path / "taken", IsADirectoryError, "is a folder, where a file must go"),
        (tiny(owner=object()), tmp_path / "new", TypeError, "cannot be saved as JSON"),
        (broken, tmp_path / "new", ValueError, "params has no"),
    ]:
        with pytest.raises(error, match=words):
            model.save(folder)
    assert files(tmp_path) == before


@pytest.mark.parametrize("target", [".", "new"])
def test_an_interrupt_among_the_weights_leaves_no_trace(tmp_path, monkeypatch, target):
    fill(tmp_path, tiny(), sharded=False)
    before, model, count = files(tmp_path), tiny_gpt2(), itertools.count()

    def asnumpy(x):
        if next(count) == 5:
            raise KeyboardInterrupt
        return x

    monkeypatch.setattr(_arrays, "asnumpy", asnumpy)
    with pytest.raises(KeyboardInterrupt):
        model.save(tmp_path / target)
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    ("fault", "has_links", "sharded"),
    [
        ("error", True, True),
        ("interrupt", True, False),
        ("death", True, False),
        ("death", True, True),
        ("error", False, False),
        ("interrupt", False, True),
    ],
)
def test_a_fault_at_any_call_leaves_one_whole_model(tmp_path, monkeypatch, sharded, fault, has_links):
    """An error comes in place of a call and an interrupt just after it. After death no call has any effect."""
    old, source, template = tiny(num_hidden_layers=1), tmp_path / "source", tmp_path / "template"
    fill(template, old, sharded=sharded)
    tiny_gpt2(n_layer=1).save(source)
    (source / GENERATION).write_text('{"eos_token_id": 5}')
    new, outcomes, calls = load(source), [], []
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # which is slow, and shows only in a power cut

    def faulty(name, at):
        function = getattr(os, name)

        def call(*arguments, **options):
            if name in ("link", "symlink") and not has_links:
                raise OSError(errno.EPERM, "no links here")
            calls.append(name)
            if fault == "death" and len(calls) > at:
                raise SystemExit
            if fault == "error" and len(calls) == at + 1:
                raise OSError(errno.ENOSPC, "injected")
            function(*arguments, **options)
            if fault == "interrupt" and len(calls) == at + 1:
                raise KeyboardInterrupt

        return call

    for at in itertools.count():
        folder, has_raised = shutil.copytree(template, tmp_path / "folder"), False
        calls.clear()
        with monkeypatch.context() as patch:
            for name in CALLS:
                patch.setattr(os, name, faulty(name, at))
            try:
                new.save(folder)
            except (OSError, KeyboardInterrupt, SystemExit):
                has_raised = True
        outcomes.append([identity(old), identity(new)].index(identity(load(folder))))
        assert has_raised or outcomes[-1] == 1
        assert files(folder).items() >= USERS.items()
        if outcomes[-1] == 0 and fault != "death":
            assert files(folder) == files(template)
        new.save(folder)  # which clears up any links
        assert identity(load(folder)) == identity(new)
        assert not any(x.is_symlink() or x.name == INDEX for x in folder.iterdir())
        shutil.rmtree(folder)
        if len(calls) <= at:
            break
    assert outcomes.count(0) > 5
    assert outcomes[-1] == 1
