"""Wrappers forward every optional member, and none is probed but through its declaration."""

import re
from pathlib import Path

import jax
import pytest

import specjax
from specjax import drafters, models
from specjax._capabilities import DrafterCapabilities, TargetCapabilities

GOLDEN = Path(__file__).parent / "models" / "golden"


@pytest.mark.parametrize("name", DrafterCapabilities.declared())
def test_merge_states_every_capability(name):
    assert hasattr(drafters.Merge(drafters.Lookup()), name)


def test_merge_can_spare_the_prompts_logits_if_all_that_read_them_can():
    class Reader(drafters.Recycle):
        _can_spare_prompt_logits = False

    jax.tree_util.register_pytree_node(Reader, lambda self: ((), self), lambda self, _: self)
    assert drafters.Merge(drafters.Recycle(), drafters.Lookup())._can_spare_prompt_logits
    assert not drafters.Merge(drafters.Recycle(), Reader())._can_spare_prompt_logits


def test_a_model_on_a_mesh_states_what_the_model_does():
    mesh = jax.make_mesh((1, 1), ("data", "model"))
    sharded = models.from_pretrained(GOLDEN / "llama", mesh=mesh).paged(pages=4)
    stated = [name for name in TargetCapabilities.declared() if hasattr(sharded.tree, name)]
    assert {"_packs_nodes", "reserve"} <= set(stated)
    assert all(hasattr(sharded, name) for name in stated)


def test_no_module_probes_a_capability_itself():
    names = "|".join(TargetCapabilities.declared() | DrafterCapabilities.declared())
    probe = re.compile(rf'(get|has)attr\(([\w.]*(target|drafter|model)), "({names})"')
    files = Path(specjax.__file__).parent.rglob("*.py")
    assert not [file.name for file in files if probe.search(file.read_text())]
