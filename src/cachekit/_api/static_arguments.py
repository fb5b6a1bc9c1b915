"""Validates and applies `static_argnums` and `static_argnames`."""

import inspect
from collections.abc import Callable, Iterable

from cachekit._cache.diagnostics import argument_trees
from cachekit._cache.diagnostics.argument_trees import StaticArgumentLeaf

type ArgsAndKwargs = tuple[tuple[object, ...], dict[str, object]]


class StaticArguments:
    """The indices and names of the static arguments. Old pickles hold these attribute names."""

    def __init__(self, argnums: Iterable[int], argnames: Iterable[str]) -> None:
        self.numbers = frozenset(argnums)
        self.names = frozenset(argnames)

    @classmethod
    def from_function(
        cls, fun: Callable[..., object], argnums: int | Iterable[int], argnames: str | Iterable[str]
    ) -> StaticArguments:
        """Validate `argnums` and `argnames` against `fun`, and infer each from the other."""
        argnums = _as_tuple(argnums, int, "static_argnums")
        argnames = _as_tuple(argnames, str, "static_argnames")
        parameters = argument_trees.find_parameters(fun) if argnums or argnames else None
        if parameters is None:
            return cls(argnums, argnames)
        parameter_kinds = {parameter.kind for parameter in parameters}
        positional_names = argument_trees.list_positional_names(parameters)
        for index in argnums:
            is_in_range = -len(positional_names) <= index < len(positional_names)
            if not is_in_range and inspect.Parameter.VAR_POSITIONAL not in parameter_kinds:
                raise ValueError(
                    f"static_argnums has {index}, but the function takes "
                    f"{len(positional_names)} positional arguments."
                )
        for name in set(argnames) - {parameter.name for parameter in parameters}:
            if inspect.Parameter.VAR_KEYWORD not in parameter_kinds:
                raise ValueError(f"static_argnames has {name!r}, which the function does not take.")
        inferred_argnums = [
            index for index, name in enumerate(positional_names) if name in argnames
        ]
        inferred_argnames = [
            name for index, name in enumerate(positional_names) if index in argnums
        ]
        return cls([*argnums, *inferred_argnums], [*argnames, *inferred_argnames])

    def wrap_arguments(self, args: tuple[object, ...], kwargs: dict[str, object]) -> ArgsAndKwargs:
        """Wrap each static argument in a `StaticArgumentLeaf`, so that it is not flattened."""
        if self.numbers:
            args = tuple(
                _wrap_static_value(value, index)
                if index in self.numbers or index - len(args) in self.numbers
                else value
                for index, value in enumerate(args)
            )
        if self.names:
            kwargs = {
                name: _wrap_static_value(value, name) if name in self.names else value
                for name, value in kwargs.items()
            }
        return args, kwargs


def unwrap_static_arguments(args: tuple[object, ...], kwargs: dict[str, object]) -> ArgsAndKwargs:
    """Invert `StaticArguments.wrap_arguments`."""

    def unwrap(value: object) -> object:
        return value.value if type(value) is StaticArgumentLeaf else value

    return tuple(map(unwrap, args)), {name: unwrap(value) for name, value in kwargs.items()}


def _wrap_static_value(value: object, index_or_name: int | str) -> StaticArgumentLeaf:
    try:
        hash(value)
    except TypeError as error:
        raise ValueError(
            f"The static argument {index_or_name!r} must be hashable, "
            f"and a {type(value).__name__} is not."
        ) from error
    return StaticArgumentLeaf(value)


def _as_tuple[T](value: object, item_type: type[T], option_name: str) -> tuple[T, ...]:
    if value is None:
        return ()
    items = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(item, item_type) for item in items):
        raise TypeError(f"{option_name} takes one {item_type.__name__} or several, not {value!r}.")
    return items
