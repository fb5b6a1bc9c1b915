"""The development cases, which may be used to tune the heuristics."""

from pathlib import Path

from case import SQUARE_TO_ABS, Case, Kind

PROGRAMS = Path(__file__).resolve().parent / "programs"
LOGIT_PENALTY = "jnp.mean(losses)", "jnp.mean(losses) + 0.01 * jnp.mean(jnp.square(logits))"
TRANSFORMER_CALLS = {
    "linen": "train_step(state, batch, key)",
    "nnx": "train_step(model, optimizer, batch)",
    "equinox": "train_step(model, optimizer_state, batch, key)",
}

CASES = [
    Case(
        "Playground",
        Kind.LIBRARY,
        PROGRAMS / "playground_rollout.py",
        "the reward's form",
        SQUARE_TO_ABS,
        "play(weights, keys)",
    ),
    Case(
        "Brax",
        Kind.LIBRARY,
        PROGRAMS / "brax_rollout.py",
        "a reward's weight",
        ("=0.001", "=0.1"),
        "evaluate(jax.random.PRNGKey(0))",
    ),
    Case(
        "Craftax",
        Kind.LIBRARY,
        PROGRAMS / "craftax_rollout.py",
        "a bonus's form",
        ("_health", "_health**2"),
        "play(keys)",
    ),
    Case(
        "Diffrax",
        Kind.LIBRARY,
        PROGRAMS / "diffrax_fit.py",
        "the loss's form",
        SQUARE_TO_ABS,
        "update(rates)",
    ),
    Case(
        "Optimistix",
        Kind.LIBRARY,
        PROGRAMS / "optimistix_fit.py",
        "the score's form",
        SQUARE_TO_ABS,
        "differentiate(curves)",
    ),
    Case(
        "NumPyro",
        Kind.LIBRARY,
        PROGRAMS / "numpyro_regression.py",
        "a prior's scale",
        ("5.0", "0.3"),
        "mcmc.run(jax.random.key(0), x, y)",
        tolerance=0.02,
    ),
    Case(
        "BlackJAX",
        Kind.LIBRARY,
        PROGRAMS / "blackjax_regression.py",
        "a prior's scale",
        ("0.3 *", "0.7 *"),
        "sample(jax.random.key(0))",
        tolerance=0.05,
    ),
    Case(
        "dynamiqs",
        Kind.LIBRARY,
        PROGRAMS / "dynamiqs_control.py",
        "the loss's form",
        SQUARE_TO_ABS,
        "update(drive)",
    ),
    Case(
        "NNX",
        Kind.LIBRARY,
        PROGRAMS / "nnx_transformer.py",
        "the learning rate",
        ("0.003", "0.001"),
        "train(model, optimizer, x)",
    ),
    Case(
        "Pgx",
        Kind.LIBRARY,
        PROGRAMS / "pgx_self_play.py",
        "the score's form",
        SQUARE_TO_ABS,
        "play(keys)",
    ),
    Case(
        "OTT",
        Kind.LIBRARY,
        PROGRAMS / "ott_matching.py",
        "a penalty's form",
        SQUARE_TO_ABS,
        "update(points)",
    ),
    Case(
        "Exponax",
        Kind.LIBRARY,
        PROGRAMS / "exponax_control.py",
        "the loss's form",
        SQUARE_TO_ABS,
        "update(first)",
    ),
    *(
        Case(
            f"{library}-{block_count}",
            Kind.MODEL,
            PROGRAMS / f"{library}_language_model.py",
            "a new term in the loss",
            LOGIT_PENALTY,
            call,
            block_count=block_count,
        )
        for library, call in TRANSFORMER_CALLS.items()
        for block_count in (4, 8, 24)
    ),
    Case(
        "decoder",
        Kind.MODEL,
        PROGRAMS / "kv_cache_decoder.py",
        "a soft cap on the logits",
        ("log_softmax(logits)", "log_softmax(5 * jnp.tanh(logits / 5))"),
        "generate(params, prompt)",
    ),
    Case(
        "langevin",
        Kind.UNROLLED,
        PROGRAMS / "langevin_sampling.py",
        "the observable's form",
        SQUARE_TO_ABS,
        "sample(positions, key)",
    ),
    Case(
        "optimizer-steps",
        Kind.UNROLLED,
        PROGRAMS / "optimizer_steps.py",
        "the loss's form",
        SQUARE_TO_ABS,
        "train(params, optimizer_state, inputs, targets)",
    ),
    Case(
        "circuit",
        Kind.UNROLLED,
        PROGRAMS / "quantum_circuit.py",
        "a new term in the loss",
        ("return energy\n", "return energy + 0.01 * jnp.sum(angles**2)\n"),
        "update(angles)",
    ),
    Case(
        "humanoids",
        Kind.SIMULATOR,
        PROGRAMS / "humanoid_rollout.py",
        "the reward's form",
        SQUARE_TO_ABS,
        "evaluate(policy, velocities)",
    ),
    Case(
        "humanoids-checkout",
        Kind.SIMULATOR,
        PROGRAMS / "humanoid_rollout.py",
        "the reward's form",
        SQUARE_TO_ABS,
        "evaluate(policy, velocities)",
        checkout_package="mujoco",
    ),
]
