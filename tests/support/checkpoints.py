"""Writes a checkpoint like another, with its own tensors and changes to the config."""

import json

from safetensors.numpy import save_file


def saved(folder, like, tensors, **changes):
    folder.mkdir()
    config = json.loads((like / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    save_file(tensors, folder / "model.safetensors")
    return folder
