"""Train a Flax Linen transformer with dropout to predict the next token."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

BLOCK_COUNT = 8
WIDTH = 64
VOCABULARY_SIZE = 128


class Block(nn.Module):
    dropout_rate: float = 0.1

    @nn.compact
    def __call__(self, x, mask, train):
        y = nn.LayerNorm()(x)
        y = nn.MultiHeadDotProductAttention(num_heads=4, dropout_rate=self.dropout_rate)(
            y, mask=mask, deterministic=not train
        )
        x = x + nn.Dropout(self.dropout_rate, deterministic=not train)(y)
        y = nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x)))
        y = nn.Dense(WIDTH)(y)
        return x + nn.Dropout(self.dropout_rate, deterministic=not train)(y)


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens, train):
        length = tokens.shape[1]
        positions = self.param("positions", nn.initializers.normal(0.02), (length, WIDTH))
        x = nn.Embed(VOCABULARY_SIZE, WIDTH)(tokens) + positions
        mask = nn.make_causal_mask(tokens)
        for _ in range(BLOCK_COUNT):
            x = Block()(x, mask, train)
        return nn.Dense(VOCABULARY_SIZE)(nn.LayerNorm()(x))


@jax.jit
def train_step(state, batch, key):
    dropout_key = jax.random.fold_in(key, state.step)

    def compute_loss(params):
        logits = state.apply_fn(
            {"params": params}, batch[:, :-1], train=True, rngs={"dropout": dropout_key}
        )
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:])
        return jnp.mean(losses)

    loss, gradients = jax.value_and_grad(compute_loss)(state.params)
    return state.apply_gradients(grads=gradients), loss


batch = np.random.default_rng(0).integers(VOCABULARY_SIZE, size=(16, 33), dtype=np.int32)
init_key, key = jax.random.split(jax.random.key(0))
model = Transformer()
params = model.init(init_key, batch[:, :-1], train=False)["params"]
state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(1e-3))
history = []
for _ in range(3):
    state, loss = train_step(state, batch, key)
    history.append(loss.item())
print(history)
