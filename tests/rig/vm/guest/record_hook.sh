#!/system/bin/sh
# Stands in for nvidia-cdi-hook: notes its arguments, and the container's state that a runtime sends.
printf '%s\t%s\n' "$*" "$(/system/bin/cat)" >> /run/cdi-hook-calls
