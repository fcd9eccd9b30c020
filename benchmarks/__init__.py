"""Each benchmark runs jaxcache and its peer in turns, in one run, and reports their ratio."""
