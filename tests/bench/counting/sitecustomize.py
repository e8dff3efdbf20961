"""With this folder on PYTHONPATH, the plugin prints what each call from the kubelet waits for."""

import os
import re
import sys
import threading

_REQUEST = re.compile(rb"([A-Z]+) (\S+) HTTP/1\.1\r\n")


def _note(words):
    if threading.current_thread().name.startswith("dra.sock"):
        os.write(2, f"cost: {words}\n".encode())


def _audit(event, arguments):
    if event == "http.client.send" and isinstance(arguments[1], bytes):
        if request := _REQUEST.match(arguments[1]):
            _note(b" ".join(request.groups()).decode())
    elif event == "open" and arguments[2] & os.O_DSYNC:
        _note("fsync each write")
    elif event == "subprocess.Popen":
        _note("run program")


def _counted(sync):
    def counted(descriptor):
        _note("fsync folder" if os.path.isdir(descriptor) else "fsync file")
        sync(descriptor)

    return counted


os.fsync, os.fdatasync = _counted(os.fsync), _counted(os.fdatasync)
sys.addaudithook(_audit)
