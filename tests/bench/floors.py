"""The least that any program must do for the same work."""

import http.client
import json
import os
import ssl

from tests.bench.measuring import timed_ms


class LeanClient:
    """One kept-alive connection, with no retries and no models. For one thread."""

    def __init__(self, plane, token):
        context = ssl.create_default_context(cafile=plane.ca_file)
        self._connection = http.client.HTTPSConnection(plane.address, plane.port, context=context)
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

    def send(self, method, path, body=None):
        self._connection.request(method, path, body, self._headers)
        response = self._connection.getresponse()
        data = response.read()
        if response.status >= 300:
            raise RuntimeError(f"{method} {path} gave {response.status}: {data[:500].decode()}")
        return data

    def close(self):
        self._connection.close()


class PrepareFloor:
    """One GET of a claim, and one durable write of its allocation."""

    def __init__(self, client, claim_path, folder):
        self._client, self._claim_path = client, claim_path
        folder.mkdir(exist_ok=True)
        self._folder, self._draft, self._file = map(str, (folder, folder / "new", folder / "claim"))

    def __call__(self):
        taken_ms = timed_ms(self._prepare)
        os.unlink(self._file)
        return taken_ms

    def _prepare(self):
        claim = json.loads(self._client.send("GET", self._claim_path))
        file = os.open(self._draft, os.O_WRONLY | os.O_CREAT)
        os.write(file, json.dumps(claim["status"]["allocation"]).encode())
        os.fsync(file)
        os.close(file)
        os.rename(self._draft, self._file)
        folder = os.open(self._folder, os.O_RDONLY)
        os.fsync(folder)
        os.close(folder)
