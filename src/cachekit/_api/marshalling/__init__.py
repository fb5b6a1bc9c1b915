"""Passes Python values into and out of a trace, with the semantics of a plain Python call.

Only arrays cross a boundary. Pytree flattening would sort dictionaries, duplicate an object that is
referenced twice, and drop the attributes that a `flatten` function omits. This package therefore
flattens values as an object graph:

- graph.py: a `GraphDef` is the list of steps that builds such a graph from its arrays.
- flattening.py finds the arrays and the `GraphDef` of a value, and arguments.py those of a call.
  Calls with equal `GraphDef`s share a trace, which runs on a copy that is built from tracers.
- results.py finds the `GraphDef` of the function's result and of its mutations of that copy. Each
  call then builds it from the program's outputs and the caller's own objects.
- leaked_tracers.py finds the tracers that are stored anywhere else. Such a call is inlined.
"""
