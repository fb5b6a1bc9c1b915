"""Keeps the pickles of earlier releases loadable.

A pickle refers to a class or function by module and name, and both can change. The tests and their
fixtures are in tests/migrations.
"""

import pkgutil
import sys
import types

_CACHE_NAMES = (
    "_api.management.cache Cache configure Imported=ImportResult Problem=VerificationFailure"
)
_TIMING_NAMES = "_tools.bench.measurement Start=StartupMetrics Steady=SteadyStateTiming"
_WARM_NAMES = "_tools.warm.precompilation warm warm_many JobResult"
# Maps each former module to its present module, followed by the names that a pickle can refer to.
# A renamed attribute is written as `old=new`. A parent package needs a row too, with no names.
_MOVED_MODULES = {
    "_api.by_name": "_api.named_subfunction NamedSubfunction",
    "_api.decorator_args": "_options DecoratorArgs=Options",
    "_api.enabling": "_api.enable enable",
    "_api.splitting": "_api.split split",
    "_arguments": "_api.static_arguments StaticArguments",
    "_bench": "_tools.bench",
    "_bench.comparison": "_tools.bench.comparison compare Comparison CompileComparison",
    "_bench.runs": _TIMING_NAMES,
    "_cache": _CACHE_NAMES,
    "_causes": "_cache.diagnostics.causes Cause",
    "_decorator": "_api",
    "_decorator.by_name": "_api.named_subfunction NamedSubfunction",
    "_decorator.decorator_args": "_options DecoratorArgs=Options",
    "_decorator.static_tree": "_api.static_arguments StaticArguments",
    "_decorator.subfunction": "_api.subfunction cached_subfunction Subfunction "
    "Bound=BoundSubfunction _call_module=call_module",
    "_explain": "_cache.diagnostics.misses Explanation",
    "_explain.causes": "_cache.diagnostics.causes Cause",
    "_explain.misses": "_cache.diagnostics.misses Explanation",
    "_manage": "_api.management",
    "_manage.cache": _CACHE_NAMES,
    "_store": "_cache.storage",
    "_store.config": "_cache.storage.config StoreConfig",
    "_store.inventory": "_cache.storage.inventory Item",
    "_store.options": "_cache.storage.config Options=StoreConfig",
    "_store.statistics": "_cache.storage.statistics Stats",
    "_subfunction": "_api.subfunction cached_subfunction Subfunction "
    "Bound=BoundSubfunction _call_module=call_module Choices=Options",
    "_tools.bench.runs": _TIMING_NAMES,
    "_tools.splitting": "_api.split split",
    "_tools.warming": _WARM_NAMES,
    "_warm": _WARM_NAMES,
    "_watch": "_tools.watch watch no_recompiles",
    "_watch.report": "_tools.watch.report Report Finding",
}
# These former modules are packages today, whose `__getattr__` calls `resolve_moved_name`.
_REUSED_MODULE_NAMES = {"_cache"}


def resolve_moved_name(module_name: str, name: str) -> object:
    """Import and return the object that an earlier release had as `name` in `module_name`."""
    present_module, *names = _MOVED_MODULES[module_name.removeprefix("cachekit.")].split()
    for old_name, _, new_name in (pair.partition("=") for pair in names):
        if old_name == name:
            return pkgutil.resolve_name(f"cachekit.{present_module}:{new_name or old_name}")
    raise AttributeError(f"module {module_name!r} has no attribute {name!r}")


class _LegacyModule(types.ModuleType):
    def __getattr__(self, name: str) -> object:
        return resolve_moved_name(self.__name__, name)


def install_legacy_modules() -> None:
    """Add the former modules to `sys.modules`. They import nothing until a pickle is loaded."""
    for name in _MOVED_MODULES.keys() - _REUSED_MODULE_NAMES:
        sys.modules[f"cachekit.{name}"] = _LegacyModule(f"cachekit.{name}")
