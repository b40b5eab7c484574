"""The world outside a function: what it reads there, what it changes, and the Python that it calls.

Traced code never holds one of the caller's mutable objects. `world` gives it a *shadow* of each:
a tracer for an array or a number, a copy of a container (`containers`), a function with shadow
globals (`namespaces`), or a proxy for any other object (`proxies`). So tracing changes nothing, and
loops and branches treat a shadow like any local value.

Each read adds a line to a `script`, which becomes the Python that runs before the native code on
every call. It follows the same paths, hands over the arrays and numbers that it finds, and checks
that all else is as it was. A call that is not known to be pure (`purity`) is made again on every
call (`python_calls`). Afterwards `changes` are stored and results rebuilt (`exports`).
"""
