"""Guards: finds the state that a function can read, and detects changes to it.

`DependencyGraph` finds that state by traversing the `ObjectState` of each reachable object. An
object counts as unchanged only if all of its state can be read. Three classes use the graph:

- `TraceGuard` proves that nothing has changed within a process. It runs when a caller is traced.
- `Fingerprint` proves the same across processes, for `trace="cached"`.
- `EagerGuard` checks only the names in user code, which is cheap enough for each eager call.

The graph is a static prediction, so a trace also records what it actually reads (recording.py,
read_set.py). Dependencies that the graph lacks are added to the `TraceGuard` and stored as
`RecordedDependencies`. If that is impossible, the trace is not reused.
"""

from cachekit._trace_cache.guards.dependency_graph import DependencyGraph
from cachekit._trace_cache.guards.eager_guard import EagerGuard
from cachekit._trace_cache.guards.file_dependencies import with_file_digests
from cachekit._trace_cache.guards.fingerprint import Fingerprint
from cachekit._trace_cache.guards.identity_analysis import may_list_attributes, may_observe_identity
from cachekit._trace_cache.guards.object_state import (
    UncacheableTraceError,
    is_plain_data,
    is_same_value,
)
from cachekit._trace_cache.guards.python_readers import ExplicitDependencies
from cachekit._trace_cache.guards.read_set import ReadSet
from cachekit._trace_cache.guards.recorded_dependencies import RecordedDependencies
from cachekit._trace_cache.guards.state_readers import are_equivalent
from cachekit._trace_cache.guards.trace_guard import TraceGuard
from cachekit._trace_cache.guards.tracer_detection import contains_tracer
