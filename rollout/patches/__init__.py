"""Every hook into SGLang, and the objects that take the place of its own."""
