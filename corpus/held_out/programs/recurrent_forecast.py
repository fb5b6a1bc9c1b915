"""Train an Equinox LSTM to forecast a signal, with a Python loop over time."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

HIDDEN_SIZE = 64
SEQUENCE_LENGTH = 48


class Forecaster(eqx.Module):
    cell: eqx.nn.LSTMCell
    readout: eqx.nn.Linear

    def __init__(self, key):
        cell_key, readout_key = jax.random.split(key)
        self.cell = eqx.nn.LSTMCell(4, HIDDEN_SIZE, key=cell_key)
        self.readout = eqx.nn.Linear(HIDDEN_SIZE, 4, key=readout_key)

    def __call__(self, sequence):
        state = jnp.zeros(HIDDEN_SIZE), jnp.zeros(HIDDEN_SIZE)
        predictions = []
        for t in range(len(sequence)):
            state = self.cell(sequence[t], state)
            predictions.append(self.readout(state[0]))
        return jnp.stack(predictions)


def compute_loss(model, signals):
    return jnp.square(jax.vmap(model)(signals[:, :-1]) - signals[:, 1:]).mean()


@eqx.filter_jit
def train_step(model, optimizer_state, signals):
    loss, gradients = eqx.filter_value_and_grad(compute_loss)(model, signals)
    updates, optimizer_state = optimizer.update(gradients, optimizer_state)
    return eqx.apply_updates(model, updates), optimizer_state, loss


frequencies = np.random.default_rng(0).uniform(0.1, 0.5, size=(32, 1, 4))
signals = np.sin(frequencies * np.arange(SEQUENCE_LENGTH + 1)[:, None]).astype(np.float32)
model = Forecaster(jax.random.key(0))
optimizer = optax.adam(3e-3)
optimizer_state = optimizer.init(eqx.filter(model, eqx.is_array))
history = []
for _ in range(5):
    model, optimizer_state, loss = train_step(model, optimizer_state, signals)
    history.append(loss.item())
print(history)
