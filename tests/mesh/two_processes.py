"""One of two processes with two devices each: PORT NUMBER OUTPUTS_ALONE."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from mesh.cases import CAPACITY, FOLDER, PROMPTS, options
from safetensors.numpy import load_file
from toys import outputs

import specjax
from specjax import drafters, models

address = f"127.0.0.1:{sys.argv[1]}"
jax.distributed.initialize(
    address,
    num_processes=2,
    process_id=int(sys.argv[2]),
    coordinator_bind_address=address,
    cluster_detection_method="deactivate",
)
# Both axes cross from one process to the other.
devices = np.array(jax.devices())[[[0, 2], [3, 1]]]
mesh = Mesh(devices, ("data", "model"), axis_types=(AxisType.Explicit,) * 2)

# A tensor leaves the model, and comes back as a trainer would hold it.
name = "model.layers.1.self_attn.v_proj.weight"
stored = load_file(FOLDER / "model.safetensors")[name]
held = jax.device_put(stored, NamedSharding(mesh, PartitionSpec("data", "model")))
target = models.with_weights(models.from_pretrained(FOLDER, mesh=mesh), {name: 0 * stored})
target = models.with_weights(target, {name: held})

result = specjax.generate(
    target, drafters.Lookup(4), PROMPTS, **options(slice(None)), capacity=CAPACITY
)
result.raise_for_status()
assert outputs(result) == json.loads(Path(sys.argv[3]).read_text())
assert np.asarray(result.rounds).all()
