"""Train a Flax NNX transformer with dropout to predict the next token."""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

BLOCK_COUNT = 8
WIDTH = 64
VOCABULARY_SIZE = 128
SEQUENCE_LENGTH = 32


class Block(nnx.Module):
    def __init__(self, rngs):
        self.attention_norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            4, WIDTH, dropout_rate=0.1, deterministic=False, decode=False, rngs=rngs
        )
        self.mlp_norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x, mask):
        x = x + self.dropout(self.attention(self.attention_norm(x), mask=mask))
        return x + self.dropout(self.down(nnx.gelu(self.up(self.mlp_norm(x)))))


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.token_embedding = nnx.Embed(VOCABULARY_SIZE, WIDTH, rngs=rngs)
        self.position_embedding = nnx.Embed(SEQUENCE_LENGTH, WIDTH, rngs=rngs)
        self.blocks = nnx.List([Block(rngs) for _ in range(BLOCK_COUNT)])
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, VOCABULARY_SIZE, rngs=rngs)

    def __call__(self, tokens):
        x = self.token_embedding(tokens) + self.position_embedding(jnp.arange(tokens.shape[1]))
        mask = nnx.make_causal_mask(tokens)
        for block in self.blocks:
            x = block(x, mask)
        return self.head(self.norm(x))


def compute_loss(model, batch):
    logits = model(batch[:, :-1])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:])
    return jnp.mean(losses)


@nnx.jit
def train_step(model, optimizer, batch):
    loss, gradients = nnx.value_and_grad(compute_loss)(model, batch)
    optimizer.update(model, gradients)
    return loss


generator = np.random.default_rng(0)
batch = generator.integers(VOCABULARY_SIZE, size=(16, SEQUENCE_LENGTH + 1), dtype=np.int32)
model = Transformer(nnx.Rngs(params=0, dropout=1))
optimizer = nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)
print([train_step(model, optimizer, batch).item() for _ in range(3)])
