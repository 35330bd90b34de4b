"""The pytest plugin.

Every project that has atf installed loads `options`, `fixtures` and `run`, so those import nothing
else of atf. `run.wake` loads the rest once something uses it.
"""

pytest_plugins = ["atf.plugin.options", "atf.plugin.run", "atf.plugin.fixtures"]
