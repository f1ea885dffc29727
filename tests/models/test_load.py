"""Checkpoints in folders, whole and damaged."""

import json
import os
import sys

import numpy as np
import pytest

import cukern as ck
from cukern._models import weights
from cukern._models.config import HEAD
from cukern._models.llama import EMBEDDING, FINAL_NORM
from tests.helpers.models import TINY, device_name, edit_json, identity, tiny
from tests.models import processes

save_file = pytest.importorskip("safetensors.numpy").save_file
INDEX = "model.safetensors.index.json"


def save(folder, params, **changes):
    (folder / "config.json").write_text(json.dumps(TINY | changes))
    save_file(params, folder / "model.safetensors")
    return folder


def load(source):
    return ck.models.load(source, device="cpu")


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path, tiny().params)


@pytest.mark.parametrize(("saved", "asked"), [(ck.bfloat16, None), (ck.bfloat16, "float16"), (np.float32, "bfloat16")])
def test_weights_arrive_piece_by_piece(place, tmp_path, monkeypatch, saved, asked):
    monkeypatch.setattr(weights, "_PIECE_ELEMENTS", 3000)
    params = tiny(saved).params
    model = ck.models.load(str(save(tmp_path, params)), dtype=asked, device=device_name(place))
    assert model.dtype == (asked or saved)
    assert list(model.params) == list(params)
    for name, weight in model.params.items():
        assert isinstance(weight, place.xp.ndarray)
        np.testing.assert_array_equal(ck.asnumpy(weight), params[name].astype(model.dtype))


@pytest.mark.parametrize("names", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_a_tied_table_may_have_either_name(tmp_path, names):
    params = tiny(tie_word_embeddings=True).params
    table = params.pop(EMBEDDING)
    params["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(8)  # as in older checkpoints
    model = load(save(tmp_path, params | dict.fromkeys(names, table), tie_word_embeddings=True))
    assert HEAD not in model.params
    np.testing.assert_array_equal(model.params[EMBEDDING], table)


def test_the_generation_config_has_the_last_word_on_the_end_of_text(tmp_path):
    save(tmp_path, tiny().params, eos_token_id=2)
    assert load(tmp_path).config.eos_ids == (2,)
    for content, expected in [({"top_k": 5}, (2,)), ({"eos_token_id": [7, 2]}, (7, 2))]:
        (tmp_path / "generation_config.json").write_text(json.dumps(content))
        assert load(tmp_path).config.eos_ids == expected


@pytest.mark.parametrize(
    ("tensors", "changes", "words"),
    [
        ({}, {"num_hidden_layers": 3}, "has no tensor model.layers.2.input_layernorm.weight"),
        ({}, {"num_hidden_layers": 1}, "has a tensor model.layers.1.*no place"),
        ({}, {"vocab_size": 212}, r"embed_tokens.* has shape \(211, 48\); its config needs \(212, 48\)"),
        ({}, {"num_hidden_layers": 10**9}, "num_hidden_layers must be at most"),
        ({}, {"intermediate_size": 10**9}, r"its config needs \(1000000000, 48\)"),
        ({}, {"transformers_weights": "../model.safetensors"}, "transformers_weights is '../model"),
        ({}, {"transformers_weights": "adapter_model.bin"}, "transformers_weights is 'adapter"),
        ({HEAD: np.ones((3, 48))}, {"tie_word_embeddings": True}, r"lm_head.weight in .* has shape \(3, 48\)"),
        ({}, {"model_type": "gpt_neox"}, "unsupported config"),
        ({"model.layers.0.self_attn.q_proj.bias": np.ones(96)}, {}, "has a tensor .*q_proj.bias"),
        ({FINAL_NORM: np.ones(48, np.int8)}, {}, "model.norm.weight in .* has dtype I8"),
    ],
)
def test_tensors_that_do_not_fit_the_config(tmp_path, tensors, changes, words):
    with pytest.raises(ValueError, match=words):
        load(save(tmp_path, tiny().params | tensors, **changes))


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_truncated_file(folder, file, length):
    (folder / file).write_bytes((folder / file).read_bytes()[:length])
    with pytest.raises(ValueError, match=f"{file} is truncated"):
        load(folder)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_missing_file(folder, file):
    (folder / file).unlink()
    with pytest.raises(FileNotFoundError, match=f"has (no|neither) {file}"):
        load(folder)


@pytest.mark.parametrize(
    ("index", "error", "words"),
    [
        ({"weight_map": {HEAD: "a.safetensors", EMBEDDING: "lost.safetensors"}}, FileNotFoundError, "no lost.safet"),
        ({"weight_map": {HEAD: "a.safetensors", EMBEDDING: "b.safetensors"}}, ValueError, "lm_head.weight is in both"),
        ({"weight_map": {HEAD: "../a.safetensors"}}, ValueError, "names files beside it"),
        ({}, ValueError, "must have a weight_map"),
        ([], ValueError, "must hold a JSON object"),
    ],
)
def test_a_bad_index(folder, index, error, words):
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    save_file({HEAD: tiny().params[HEAD]}, folder / "b.safetensors")
    (folder / INDEX).write_text(json.dumps(index))
    with pytest.raises(error, match=words):
        load(folder)


def test_what_is_no_folder(folder):
    for source in (folder / "lost", str(folder / "lost"), "./lost", ""):
        with pytest.raises(FileNotFoundError, match="there is no folder"):
            load(source)
    with pytest.raises(NotADirectoryError, match="is a file; pass the folder"):
        load(folder / "model.safetensors")
    with pytest.raises(TypeError, match="must be a string or a path"):
        load(TINY)


@pytest.mark.parametrize(
    ("saved", "asked", "value"),
    [
        ("float32", "float16", 1e5),
        ("float32", "float16", -65520),
        ("bfloat16", "float16", 65536),
        ("float32", "bfloat16", 3.4e38),
        ("float64", "float32", 1e39),
    ],
)
def test_a_weight_that_overflows_the_dtype_is_named(place, tmp_path, saved, asked, value):
    params = tiny(saved).params
    params[HEAD][-1, -2:] = np.nan, value
    with pytest.raises(ValueError, match=f"{HEAD} holds .*, which overflows {asked}"):
        ck.models.load(save(tmp_path, params), dtype=asked, device=device_name(place))


def test_the_embeddings_dtype_may_be_too_narrow_for_another_weight(tmp_path):
    with pytest.raises(ValueError, match=f"{FINAL_NORM} holds 100000, which overflows float16"):
        load(save(tmp_path, tiny("float16").params | {FINAL_NORM: np.full(48, 1e5, np.float32)}))


def test_weights_that_round_to_the_largest_or_were_not_finite_are_no_overflow(tmp_path):
    params = tiny().params
    params[FINAL_NORM][:3] = 65519, -np.inf, np.nan
    model = ck.models.load(save(tmp_path, params), dtype="float16", device="cpu")
    np.testing.assert_array_equal(model.params[FINAL_NORM][:3], [65504, -np.inf, np.nan])


@pytest.mark.parametrize("name", ["other.safetensors", "other.safetensors.index.json"])
def test_the_config_may_name_the_weights_file(tmp_path, name):
    save(tmp_path, tiny().params, transformers_weights=name)
    save_file(chosen := tiny(seed=1).params, tmp_path / "other.safetensors")
    edit_json(tmp_path / "other.safetensors.index.json", {"weight_map": dict.fromkeys(chosen, "other.safetensors")})
    np.testing.assert_equal(load(tmp_path).params, chosen)
    (tmp_path / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {name}"):
        load(tmp_path)


def test_an_adapter_or_custom_code_is_not_left_out_in_silence(folder):
    edit_json(folder / "adapter_config.json", {"peft_type": "LORA"})
    edit_json(folder / "config.json", {"auto_map": {"AutoModelForCausalLM": "custom.Model"}})
    with pytest.warns(UserWarning, match="is loaded without") as caught:
        load(folder)
    assert "auto_map" in str(caught[0].message)
    assert "adapter_config.json" in str(caught[1].message)
    assert caught[0].filename == __file__


def test_the_head_of_another_task_is_not_left_out_in_silence(tmp_path):
    with pytest.warns(UserWarning, match="is loaded without its head for another task, such as score.weight"):
        assert identity(load(save(tmp_path, tiny().params | {"score.weight": np.ones((2, 48))}))) == identity(tiny())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_from_a_windows_editor(folder, encoding):
    (folder / "config.json").write_text(json.dumps(TINY, indent=2), encoding, newline="\r\n")
    assert load(folder).config == tiny().config


def test_a_read_only_folder_is_not_written_to(folder):
    folder.chmod(0o555)
    os.utime(folder, (0, 0))  # root could write all the same
    try:
        assert identity(load(folder)) == identity(tiny())
        assert folder.stat().st_mtime == 0
    finally:
        folder.chmod(0o755)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_weights_are_not_held_twice(tmp_path):
    params = tiny().params | {name: np.ones((2**17, 48), np.float32) for name in (EMBEDDING, HEAD)}
    save(tmp_path, params, vocab_size=2**17)
    assert processes.exit_code(processes.start(processes.check_peak_memory, tmp_path)) == 0
    (tmp_path / "model.safetensors").unlink()  # pytest keeps the folders of several runs


@pytest.mark.parametrize("package", ["safetensors", "huggingface_hub"])
def test_a_missing_package_is_named(monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=f"pip install {package}"):
        load("someone/tiny")
