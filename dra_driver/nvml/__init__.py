"""NVML, run in a child process that can be killed when it hangs or its driver changes."""
