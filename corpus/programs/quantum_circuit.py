"""Minimize the energy of an Ising chain with a variational circuit on a state vector."""

import jax
import jax.numpy as jnp
import numpy as np

QUBIT_COUNT = 6
LAYER_COUNT = 10
CNOT = np.eye(4, dtype=np.complex64)[[0, 1, 3, 2]].reshape(2, 2, 2, 2)
PAULI_X = np.array([[0, 1], [1, 0]], dtype=np.complex64)
PAULI_Z = np.array([[1, 0], [0, -1]], dtype=np.complex64)


def make_ry(angle):
    cosine, sine = jnp.cos(angle / 2), jnp.sin(angle / 2)
    return jnp.array([[cosine, -sine], [sine, cosine]], dtype=jnp.complex64)


def make_rz(angle):
    return jnp.diag(jnp.exp(jnp.array([-0.5j, 0.5j]) * angle))


def apply_gate(state, gate, qubit):
    return jnp.moveaxis(jnp.tensordot(gate, state, axes=(1, qubit)), 0, qubit)


def apply_cnot(state, control, target):
    state = jnp.tensordot(CNOT, state, axes=((2, 3), (control, target)))
    return jnp.moveaxis(state, (0, 1), (control, target))


def run_circuit(angles):
    state = jnp.zeros(2**QUBIT_COUNT, jnp.complex64).at[0].set(1).reshape((2,) * QUBIT_COUNT)
    i = 0
    for _ in range(LAYER_COUNT):
        for qubit in range(QUBIT_COUNT):
            state = apply_gate(state, make_ry(angles[i]), qubit)
            state = apply_gate(state, make_rz(angles[i + 1]), qubit)
            i += 2
        for qubit in range(QUBIT_COUNT - 1):
            state = apply_cnot(state, qubit, qubit + 1)
    return state


def compute_energy(angles):
    state = run_circuit(angles)
    energy = 0.0
    for qubit in range(QUBIT_COUNT - 1):
        coupled = apply_gate(apply_gate(state, PAULI_Z, qubit), PAULI_Z, qubit + 1)
        energy -= jnp.vdot(state, coupled).real
    for qubit in range(QUBIT_COUNT):
        energy -= 0.7 * jnp.vdot(state, apply_gate(state, PAULI_X, qubit)).real
    return energy


@jax.jit
def update(angles):
    energy, gradient = jax.value_and_grad(compute_energy)(angles)
    return angles - 0.05 * gradient, energy


generator = np.random.default_rng(0)
angles = generator.normal(scale=0.3, size=2 * QUBIT_COUNT * LAYER_COUNT).astype(np.float32)
energies = []
for _ in range(5):
    angles, energy = update(angles)
    energies.append(energy.item())
print(energies)
