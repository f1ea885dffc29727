"""Writes the first layers and tokens of a Llama as a checkpoint, small enough to carry to a machine with no network.

python scripts/slice_checkpoint.py FOLDER
CUKERN_TEST_SLICE=FOLDER make test PYTEST_ARGS=tests/models
"""

import argparse
import json
from pathlib import Path

from safetensors.numpy import save_file

import cukern as ck
from cukern._models import weights
from cukern._models.config import parse
from cukern._models.files import Files

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_slice(folder: Path, source: str = SMOL, layers: int = 4, vocab: int = 4096) -> None:
    model = ck.models.load(source, device="cpu")
    with Files(source) as files:
        config = files.json("config.json")
    config |= {"num_hidden_layers": min(layers, model.config.layers), "vocab_size": min(vocab, model.config.vocab)}
    tensors = {name: model.params[name][: shape[0]] for name, shape in weights.shapes(parse(config)).items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--source", default=SMOL, help="a name on the hub, or a folder")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--vocab", type=int, default=4096)
    write_slice(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
