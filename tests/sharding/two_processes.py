"""One of two processes with two devices each: PORT NUMBER OUTPUTS_ALONE."""

import dataclasses
import json
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from safetensors.numpy import load_file
from sharding.cases import CAPACITY, FOLDER, PROMPTS, options
from support.toys import outputs

import specjax
from specjax import drafters, models
from specjax._sharding.mesh import to_host

# Only process 0 writes to a compilation cache, and the two can hang if it alone reads from one.
jax.config.update("jax_enable_compilation_cache", False)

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
read = models.weights(target)[name]
np.testing.assert_array_equal(to_host(read), stored)

result = specjax.generate(
    target, drafters.Lookup(4), PROMPTS, **options(slice(None)), capacity=CAPACITY
)
result.raise_for_status()
expected = json.loads(Path(sys.argv[3]).read_text())
assert outputs(result) == expected
assert np.asarray(result.rounds).all()

# Rows are reused in a short pool. The host stops one request and cancels another.
order = [3, 0, 1, 2, 0, 3, 1, 2]
requests = [specjax.Request(PROMPTS[i], **options(slice(i, i + 1))) for i in order]
requests[4] = dataclasses.replace(requests[4], until=lambda token: True)
requests[5] = dataclasses.replace(requests[5], until=lambda token: not completions.cancel(5))
paged = target.paged(pages=20, page_size=4)
completions = specjax.generate_many(paged, drafters.Lookup(4), requests, rows=4, capacity=CAPACITY)
ended = sorted(completions, key=lambda completion: completion.id)
assert [ended[4].status, ended[5].status] == [specjax.Status.STOP, specjax.Status.CANCELLED]
wanted = [expected[i][: 1 if n in (4, 5) else None] for n, i in enumerate(order)]
assert [completion.tokens for completion in ended] == wanted
