"""Train a Linen message-passing network to predict a vector at each node of a graph."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

WIDTH = 32
NODE_COUNT = 256
EDGE_COUNT = 1024


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, *features):
        x = nn.silu(nn.Dense(WIDTH)(jnp.concatenate(features, axis=-1)))
        return nn.LayerNorm()(nn.Dense(WIDTH)(x))


class GraphNetwork(nn.Module):
    @nn.compact
    def __call__(self, graph):
        senders, receivers = graph["senders"], graph["receivers"]
        nodes = nn.Dense(WIDTH)(graph["nodes"])
        edges = nn.Dense(WIDTH)(graph["nodes"][senders] - graph["nodes"][receivers])
        for _ in range(8):
            messages = Mlp()(edges, nodes[senders], nodes[receivers])
            incoming = jax.ops.segment_sum(messages, receivers, len(nodes))
            nodes = nodes + Mlp()(nodes, incoming)
            edges = edges + messages
        return nn.Dense(3)(nodes)


@jax.jit
def train_step(params, optimizer_state, graph, targets):
    def compute_loss(params):
        return jnp.square(model.apply(params, graph) - targets).mean()

    loss, gradients = jax.value_and_grad(compute_loss)(params)
    updates, optimizer_state = optimizer.update(gradients, optimizer_state)
    return optax.apply_updates(params, updates), optimizer_state, loss


generator = np.random.default_rng(0)
graph = {
    "nodes": generator.normal(size=(NODE_COUNT, 3)).astype(np.float32),
    "senders": generator.integers(NODE_COUNT, size=EDGE_COUNT, dtype=np.int32),
    "receivers": generator.integers(NODE_COUNT, size=EDGE_COUNT, dtype=np.int32),
}
targets = np.sin(graph["nodes"])
model = GraphNetwork()
params = model.init(jax.random.key(0), graph)
optimizer = optax.adam(1e-4)
optimizer_state = optimizer.init(params)
history = []
for _ in range(3):
    params, optimizer_state, loss = train_step(params, optimizer_state, graph, targets)
    history.append(loss.item())
print(history)
