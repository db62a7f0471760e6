import hashlib
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from lightning_pcaug.data import ModelNet40DataModule
from lightning_pcaug.data.datasets import modelnet
from lightning_pcaug.data.datasets.distributions import MODELNET40_CLASSES
from tests.data.samples import POINTS, write_hdf5

NAME = modelnet.HDF5_NAME


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """A tiny stand-in for the zip, with a member that points out of its directory."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as members:
        for file in write_hdf5(tmp_path, POINTS[None], MODELNET40_CLASSES).iterdir():
            members.write(file, f"{NAME}/{file.name}")
        members.writestr("../escaped.txt", "outside")
    monkeypatch.setattr(modelnet, "HDF5_SHA256", hashlib.sha256(stream.getvalue()).hexdigest())
    return stream.getvalue()


@pytest.fixture
def serve(archive, monkeypatch):
    """Point the download at paths of a loopback server; returns the requests that it gets."""
    requests = []
    bodies = {"/whole": archive, "/cut": archive[:200], "/altered": archive[::-1]}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200 if self.path in bodies else 404)
            self.send_header("Content-Length", str(len(archive)))
            self.end_headers()
            self.wfile.write(bodies.get(self.path, archive))

        def log_message(self, *args):
            pass

    def set_urls(*paths):
        urls = [f"http://127.0.0.1:{server.server_port}{path}" for path in paths]
        monkeypatch.setattr(modelnet, "HDF5_URLS", urls)
        return requests

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield set_urls
        server.shutdown()


def load_shapes_by_download():
    return ModelNet40DataModule(num_points=8).load_shapes()


def test_downloads_once_from_the_first_address_that_works(serve, cache, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    requests = serve("/absent", "/whole", "/unused")
    assert load_shapes_by_download().points.shape == (2, 8, 3)
    assert "100%" in capsys.readouterr().err
    load_shapes_by_download()
    assert requests == ["/absent", "/whole"]
    assert not list(cache.rglob("escaped.txt"))


@pytest.mark.parametrize("path", ["/absent", "/cut", "/altered"])
def test_a_failure_leaves_no_data_and_says_where_to_put_the_file(serve, archive, cache, path):
    requests = serve(path)
    with pytest.raises(RuntimeError) as caught:
        load_shapes_by_download()
    assert f"save it as {cache / NAME}.zip" in str(caught.value)
    assert {file.suffix for file in cache.iterdir()} <= {".lock"}
    (cache / f"{NAME}.zip").write_bytes(archive)
    assert load_shapes_by_download().points.shape == (2, 8, 3)
    assert requests == [path]


def test_interrupted_unpacking_leaves_no_directory(serve, cache, monkeypatch):
    def interrupt(members, directory):
        members.extract(f"{NAME}/shape_names.txt", directory)
        raise KeyboardInterrupt

    serve("/whole")
    monkeypatch.setattr(zipfile.ZipFile, "extractall", interrupt)
    with pytest.raises(KeyboardInterrupt):
        load_shapes_by_download()
    assert not any(path.is_dir() for path in cache.iterdir())
