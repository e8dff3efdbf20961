"""The child process. It imports only the standard library and pynvml, to stay small."""
