"""Describes and validates the script or module that a command will run."""

import contextlib
import glob
import importlib.util
import symtable
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from cachekit._api import import_hooks
from cachekit._api.split import FunctionName, check_target_module
from cachekit._errors import CachekitError
from cachekit._options import Options
from cachekit._tools import target_loader


@dataclass(frozen=True)
class Script:
    argv: Sequence[str]
    """The interpreter arguments that run the script."""
    file: str | None
    """The path of the source file, or `None` if only a module name is known."""
    module: str | None
    """The module name that split names use for the script, if it runs as `__main__`."""
    directory: str
    """The directory that Python prepends to `sys.path`."""

    @classmethod
    def from_command_line(cls, name: str, arguments: Sequence[str], is_module: bool) -> Script:
        if not is_module:
            path = target_loader.resolve_script_path(name)
            return cls([name, *arguments], str(path), path.stem, str(path.parent))
        directory = str(Path.cwd())
        with _prepend_sys_path(directory):
            import_hooks.check_module_exists(name)
        return cls(["-m", name, *arguments], None, name, directory)

    @classmethod
    def from_warm_target(cls, name: str, arguments: Sequence[str], processes: int | None) -> Script:
        """Return the script that imports and warms `name`, a `script.py:name` or `module:name`."""
        argv = ["-m", "cachekit._tools.warm.job_script", str(processes or 0), name, *arguments]
        source = name.rpartition(":")[0]
        if source.endswith(".py"):
            path = target_loader.resolve_script_path(source)
            return cls(argv, str(path), None, str(path.parent))
        target_loader.check_module_name(source)
        return cls(argv, None, None, str(Path.cwd()))

    def check_options(self, options: Options) -> None:
        """Raise `CachekitError` for the errors in `options` that are detectable without imports."""
        with _prepend_sys_path(self.directory):
            for target in map(FunctionName.from_string, options.split):
                if target.module in (self.module, "__main__"):
                    self._check_defines_function(target)
                else:
                    check_target_module(target)
        for path in map(str, options.depends_on):
            if not Path(path).exists() and not glob.glob(path, recursive=True):
                raise CachekitError(f"There is no {path}, which is listed in depends-on.")

    def _check_defines_function(self, target: FunctionName) -> None:
        if self.file is None:
            return
        with contextlib.suppress(SyntaxError, ValueError):  # The interpreter will report these.
            source = importlib.util.decode_source(Path(self.file).read_bytes())
            symbols = symtable.symtable(source, self.file, "exec").get_symbols()
            names = [
                symbol.get_name()
                for symbol in symbols
                if symbol.is_assigned() or symbol.is_imported()
            ]
            if target.path[0] not in names:
                suffix = "".join("." + attribute for attribute in target.path[1:])
                hint = import_hooks.format_suggestion(
                    target.path[0], names, f"{target.module}:", suffix
                )
                raise CachekitError(
                    f"Cannot split {target}: the script defines no {target.path[0]!r}.{hint}"
                )


@contextlib.contextmanager
def _prepend_sys_path(directory: str) -> Iterator[None]:
    sys.path.insert(0, directory)
    try:
        yield
    finally:
        sys.path.remove(directory)
