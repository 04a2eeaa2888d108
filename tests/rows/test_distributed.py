"""Two real processes, each holding half of the classes."""

import concurrent.futures
import json
import socket

import numpy as np
import pytest

from support import run_python

SCRIPT = """if True:
    import json, os
    import jax, numpy as np
    from jax.sharding import NamedSharding, PartitionSpec

    address = os.environ["ADDRESS"]
    jax.distributed.initialize(
        address, 2, int(os.environ["RANK"]), cluster_detection_method="deactivate",
        coordinator_bind_address=address, initialization_timeout=60,
    )
    import jaxact

    mesh = jax.make_mesh((2,), ("model",))
    whole = np.linspace(-3, 3, 24, dtype="float32").reshape(3, 8)
    sharding = NamedSharding(mesh, PartitionSpec(None, "model"))
    logits = jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)
    loss = lambda x: jaxact.softmax_cross_entropy_with_integer_labels(x, np.array([0, 7, 4])).sum()
    value, gradient = jax.jit(jax.value_and_grad(loss))(logits)
    print("result", json.dumps([float(value), np.asarray(gradient.addressable_data(0)).tolist()]))
"""


@pytest.mark.slow
def test_classes_sharded_over_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def run(rank):
        printed = run_python(SCRIPT, ADDRESS=address, RANK=str(rank), no_proxy="127.0.0.1")
        return json.loads(printed.split("result")[1].splitlines()[0])

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        values, halves = zip(*pool.map(run, range(2)), strict=True)
    e, one_hot = np.exp(np.linspace(-3, 3, 24).reshape(3, 8)), np.eye(8)[[0, 7, 4]]
    p = e / e.sum(-1, keepdims=True)
    np.testing.assert_allclose(values, -np.sum(one_hot * np.log(p)), rtol=1e-6)
    np.testing.assert_allclose(np.concatenate(halves, -1), p - one_hot, rtol=1e-5)
