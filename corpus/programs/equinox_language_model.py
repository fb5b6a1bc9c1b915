"""Train an Equinox transformer with dropout to predict the next token."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

BLOCK_COUNT = 8
WIDTH = 64
VOCABULARY_SIZE = 128
SEQUENCE_LENGTH = 32


class Block(eqx.Module):
    attention_norm: eqx.nn.LayerNorm
    attention: eqx.nn.MultiheadAttention
    mlp_norm: eqx.nn.LayerNorm
    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout

    def __init__(self, key):
        attention_key, mlp_key = jax.random.split(key)
        self.attention_norm = eqx.nn.LayerNorm(WIDTH)
        self.attention = eqx.nn.MultiheadAttention(4, WIDTH, dropout_p=0.1, key=attention_key)
        self.mlp_norm = eqx.nn.LayerNorm(WIDTH)
        self.mlp = eqx.nn.MLP(WIDTH, WIDTH, 4 * WIDTH, 1, jax.nn.gelu, key=mlp_key)
        self.dropout = eqx.nn.Dropout(0.1)

    def __call__(self, x, mask, key):
        keys = jax.random.split(key, 3)
        y = jax.vmap(self.attention_norm)(x)
        x = x + self.dropout(self.attention(y, y, y, mask, key=keys[0]), key=keys[1])
        y = jax.vmap(self.mlp)(jax.vmap(self.mlp_norm)(x))
        return x + self.dropout(y, key=keys[2])


class Transformer(eqx.Module):
    embedding: eqx.nn.Embedding
    positions: jax.Array
    blocks: list[Block]
    norm: eqx.nn.LayerNorm
    head: eqx.nn.Linear

    def __init__(self, key):
        embedding_key, position_key, head_key, *block_keys = jax.random.split(key, BLOCK_COUNT + 3)
        self.embedding = eqx.nn.Embedding(VOCABULARY_SIZE, WIDTH, key=embedding_key)
        self.positions = 0.02 * jax.random.normal(position_key, (SEQUENCE_LENGTH, WIDTH))
        self.blocks = [Block(block_key) for block_key in block_keys]
        self.norm = eqx.nn.LayerNorm(WIDTH)
        self.head = eqx.nn.Linear(WIDTH, VOCABULARY_SIZE, key=head_key)

    def __call__(self, tokens, key):
        x = jax.vmap(self.embedding)(tokens) + self.positions
        mask = jnp.tril(jnp.ones((len(tokens), len(tokens)), dtype=bool))
        for block in self.blocks:
            key, block_key = jax.random.split(key)
            x = block(x, mask, block_key)
        return jax.vmap(self.head)(jax.vmap(self.norm)(x))


def compute_loss(model, batch, key):
    logits = jax.vmap(model)(batch[:, :-1], jax.random.split(key, len(batch)))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:])
    return jnp.mean(losses)


@eqx.filter_jit
def train_step(model, optimizer_state, batch, key):
    loss, gradients = eqx.filter_value_and_grad(compute_loss)(model, batch, key)
    params = eqx.filter(model, eqx.is_array)
    updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
    return eqx.apply_updates(model, updates), optimizer_state, loss


generator = np.random.default_rng(0)
batch = generator.integers(VOCABULARY_SIZE, size=(16, SEQUENCE_LENGTH + 1), dtype=np.int32)
model_key, key = jax.random.split(jax.random.key(0))
model = Transformer(model_key)
optimizer = optax.adamw(1e-3)
optimizer_state = optimizer.init(eqx.filter(model, eqx.is_array))
history = []
for _ in range(3):
    key, step_key = jax.random.split(key)
    model, optimizer_state, loss = train_step(model, optimizer_state, batch, step_key)
    history.append(loss.item())
print(history)
