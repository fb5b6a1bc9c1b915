"""The script that `cachekit warm module:function` runs."""

import functools
import sys
from collections.abc import Callable

from cachekit._errors import CachekitError
from cachekit._events import JobFailed, emit
from cachekit._tools import target_loader


def main() -> None:
    processes = int(sys.argv[1])
    sys.argv = sys.argv[2:]
    target = target_loader.load_target(sys.argv[0])
    if not isinstance(target, tuple | list) and not callable(target):
        raise CachekitError(f"{sys.argv[0]} is neither a function nor (outer, args).")
    value = target() if callable(target) else target
    candidates = value if isinstance(value, list) else [value]
    jobs = list(filter(None, map(target_loader.as_call_spec, candidates)))
    if jobs and len(jobs) < len(candidates):
        job_number = next(
            index
            for index, candidate in enumerate(candidates, start=1)
            if not target_loader.as_call_spec(candidate)
        )
        raise CachekitError(f"Job {job_number} of {sys.argv[0]} is not (outer, args).")

    from cachekit._calls import mode  # Import late: the user's module may configure JAX.
    from cachekit._tools.warm import precompilation

    if len(jobs) == 1 or mode.get_current_mode().is_dry_run:
        errors = [
            _run_and_get_error(functools.partial(precompilation.warm, outer, *args))
            for outer, args in jobs
        ]
    else:
        errors = [
            result.error for result in precompilation.warm_calls(jobs, None, processes or None)
        ]
    for job_number, error in enumerate(errors, start=1):
        if error:
            emit(JobFailed(f"Job {job_number} failed: {error}"))


def _run_and_get_error(job: Callable[[], object]) -> str | None:
    try:
        job()
    except CachekitError as error:
        return str(error)
    return None


if __name__ == "__main__":
    try:
        main()
    except CachekitError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
