"""`model.save`: what it writes, what it leaves alone, and what is left when it fails."""

import errno
import importlib.util
import itertools
import json
import shutil
import signal

import numpy as np
import pytest

import cukern as ck
from cukern._base import atomic
from cukern._dispatch import placement
from cukern._models import checkpoint, weights
from cukern._models.files import Files
from tests.helpers.models import TINY, both_models, device_name, identity, tiny, tiny_gpt2
from tests.models import processes

safetensors = pytest.importorskip("safetensors")
save_file = pytest.importorskip("safetensors.numpy").save_file
CONFIG, GENERATION = "config.json", "generation_config.json"
WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
USERS = {"tokenizer.json": b"{}", "optimizer.safetensors": b"moments", "logs/run.txt": b"loss"}


def load(folder, **options):
    return ck.models.load(folder, device="cpu", **options)


def read(path):
    return json.loads(path.read_text())


def files(folder):
    return {str(x.relative_to(folder)): x.is_file() and x.read_bytes() for x in folder.rglob("*")}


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

    monkeypatch.setattr(placement, "asnumpy", asnumpy)
    with pytest.raises(KeyboardInterrupt):
        model.save(tmp_path / target)
    assert files(tmp_path) == before


@pytest.fixture
def new(tmp_path):
    """A model that differs from a Llama in all three files. It is also in the folder `new`."""
    tiny_gpt2(n_layer=1).save(tmp_path / "new")
    (tmp_path / "new" / GENERATION).write_text('{"eos_token_id": 5}')
    return load(tmp_path / "new")


def assert_a_save_clears_up(folder, model):
    model.save(folder)
    assert identity(load(folder)) == identity(model)
    assert files(folder).items() >= USERS.items()
    assert {x.name for x in folder.iterdir() if not x.name.startswith("model-")} == {
        *(CONFIG, GENERATION, WHOLE, "logs", "tokenizer.json", "optimizer.safetensors")
    }
    assert not any(x.is_symlink() for x in folder.iterdir())


@pytest.mark.parametrize(
    ("fault", "has_links", "sharded"),
    [("error", True, True), ("interrupt", True, False), ("error", False, False), ("interrupt", False, True)],
)
def test_an_exception_at_any_call_leaves_one_whole_model(tmp_path, new, sharded, fault, has_links):
    """An error comes in place of a call and an interrupt just after it."""
    old, template, outcomes, calls = tiny(num_hidden_layers=1), tmp_path / "template", [], []
    fill(template, old, sharded=sharded)

    def faulty(call):
        calls.append(call)
        if fault == "error" and len(calls) == at:
            raise OSError(errno.ENOSPC, "injected")
        is_due = len(calls) == at
        call()
        if is_due:
            raise KeyboardInterrupt

    for at in itertools.count(1):
        folder, has_raised = shutil.copytree(template, tmp_path / "folder"), False
        calls.clear()
        with processes.intercepted(faulty, has_links):
            try:
                new.save(folder)
            except (OSError, KeyboardInterrupt):
                has_raised = True
        outcomes.append([identity(old), identity(new)].index(identity(load(folder))))
        assert has_raised or outcomes[-1] == 1
        if outcomes[-1] == 0:
            assert files(folder) == files(template)
        else:  # for any reader
            assert files(folder).items() >= files(tmp_path / "new").items() - {(GENERATION, b'{"eos_token_id": 5}')}
            assert read(folder / GENERATION) == {"eos_token_id": 5}
        with processes.intercepted():
            assert_a_save_clears_up(folder, new)
        shutil.rmtree(folder)
        if len(calls) < at:
            break
    assert outcomes.count(0) >= 3
    assert outcomes[-1] == 1


def as_transformers_reads(folder):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return type(model), model.generation_config.eos_token_id, [x.detach().numpy().tobytes() for x in model.parameters()]


@pytest.mark.parametrize(("has_links", "sharded"), [(True, False), (False, True)])
def test_a_kill_at_any_call_leaves_one_whole_model(tmp_path, new, has_links, sharded):
    fill(tmp_path / "old", old := tiny(num_hidden_layers=1), sharded=sharded)
    folders = []
    for at in itertools.count():
        folders.append(shutil.copytree(tmp_path / "old", tmp_path / str(at)))
        code = processes.exit_code(
            processes.start(processes.save_until_killed, tmp_path / "new", folders[-1], at, has_links)
        )
        if code != -signal.SIGKILL:
            break
    assert code == 0
    outcomes = [[identity(old), identity(new)].index(identity(load(folder))) for folder in folders]
    assert outcomes == sorted(outcomes)
    assert min(outcomes.count(0), outcomes.count(1)) > 3
    if has_links and importlib.util.find_spec("transformers"):
        expected = [as_transformers_reads(tmp_path / name) for name in ("old", "new")]
        linked = [i for i, folder in enumerate(folders) if any(x.is_symlink() for x in folder.iterdir())]
        assert {outcomes[i] for i in linked} == {0, 1}
        for i in linked:
            assert as_transformers_reads(folders[i]) == expected[outcomes[i]]
    with processes.intercepted():
        for folder in folders:
            assert_a_save_clears_up(folder, new)


@pytest.mark.parametrize("now", ["old", "new"])
def test_a_folder_left_by_a_killed_save_of_version_0_1(tmp_path, new, now):
    folder, old = tmp_path / "folder", tiny()
    stage = folder / ".saving-0a1b2c3d"
    old.save(stage / "old")
    new.save(stage / "new")
    (stage / "now").symlink_to(now)
    for name in (CONFIG, GENERATION, WHOLE):
        (folder / name).symlink_to(f"{stage.name}/now/{name}")
    assert identity(load(folder)) == identity(old if now == "old" else new)
    new.save(folder)
    shutil.rmtree(stage)
    assert identity(load(folder)) == identity(new)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_save_at_any_step_of_a_load(tmp_path, monkeypatch, new, sharded):
    """Before each file is opened, and before the first weight is read."""
    old, outcomes, steps = tiny(num_hidden_layers=1), [], []
    fill(tmp_path / "old", old, sharded=sharded)

    def interrupted(function):
        def call(*arguments):
            steps.append(function)
            if len(steps) == at:
                new.save(folder)
            return function(*arguments)

        return call

    monkeypatch.setattr(Files, "open", interrupted(Files.open))
    monkeypatch.setattr(checkpoint, "uninitialised", interrupted(checkpoint.uninitialised))
    for at in itertools.count(1):
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(at))
        steps.clear()
        outcomes.append([identity(old), identity(new)].index(identity(load(folder))))
        if len(steps) < at:
            break
    assert outcomes == [1] * (6 if sharded else 3) + [0] * 3


def test_a_save_that_renames_the_weights_which_a_load_has_open(tmp_path, monkeypatch, new):
    """Without links, a save ends by moving its files from the stage to their names."""
    folder, safe_open = tmp_path / "folder", safetensors.safe_open
    tiny().save(folder)
    new.save(folder / ".saving-cukern" / "committed")

    def finish_the_save_first(*arguments, **options):
        with atomic.locked(folder):
            return safe_open(*arguments, **options)

    monkeypatch.setattr(safetensors, "safe_open", finish_the_save_first)
    assert identity(load(folder)) == identity(new)


@pytest.mark.parametrize("has_links", [True, False])
def test_processes_that_save_and_load_at_once(tmp_path, has_links):
    """Four save three models, whose files would fit each other, while this one loads."""
    sources, shared, seen = [tmp_path / name for name in "012"], tmp_path / "shared", set()
    for i, source in enumerate(sources):
        tiny(seed=i, rope_theta=100.0 + i).save(source)
        (source / GENERATION).write_text(json.dumps({"eos_token_id": i}))
    wholes = [identity(load(source)) for source in sources]
    shutil.copytree(sources[0], shared)
    running = [
        processes.start(processes.save_repeatedly, source, shared, has_links) for source in (*sources, sources[0])
    ]
    while any(process.is_alive() for process in running):
        seen.add(wholes.index(identity(load(shared))))
    assert list(map(processes.exit_code, running)) == [0] * 4
    assert len(seen) > 1
    assert identity(load(shared)) in wholes
    assert set(files(shared)) == {CONFIG, GENERATION, WHOLE}
