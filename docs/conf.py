from importlib import metadata

project = "namedloader"
release = metadata.version(project)
extensions = ["sphinx.ext.autodoc"]
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
