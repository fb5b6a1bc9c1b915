"""Substitutes atoms for the variables of a jaxpr."""

from collections.abc import Iterable, Mapping

from jax.extend.core import Literal, Var


def substitute_variables(
    atoms: Iterable[Var | Literal], replacements: Mapping[Var, Var | Literal]
) -> list[Var | Literal]:
    """Return `atoms` with each variable that is a key of `replacements` replaced by its value."""
    # A `Literal` is not hashable, so it cannot be looked up.
    return [replacements.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]
