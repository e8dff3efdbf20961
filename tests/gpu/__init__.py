"""`make test-gpu`: what only a real GPU can show. It needs no cluster, and no installation."""
