"""Real servers, for a network namespace that has only loopback."""

import os
import socket
import subprocess
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException

from tests.paths import ROOT
from tests.waiting import eventually


@contextmanager
def ray_cluster(cpus_each):
    """A head that runs no work, and two worker nodes. Gives its address."""
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Which also keeps Ray on 127.0.0.1.
        PYTHONPATH=os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    )
    import ray
    from ray.cluster_utils import Cluster

    node = {"node_ip_address": "127.0.0.1", "object_store_memory": 100 * 2**20}
    cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, **node})
    try:
        for name in ("left", "right"):
            cluster.add_node(num_cpus=cpus_each, resources={name: 1}, **node)
        yield cluster.address
    finally:
        ray.shutdown()
        cluster.shutdown()


class S3:
    """SeaweedFS, with a bucket named `fleet`."""

    def __init__(self, folder):
        self._folder = folder
        self._process = None
        with socket.create_server(("127.0.0.1", 0)) as probe:
            # SeaweedFS also listens 10,000 above each port.
            self._first = 10_000 + probe.getsockname()[1] % 9_000
        self.environment = {
            "AWS_ENDPOINT": f"http://127.0.0.1:{self._first + 3}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": "only-for-tests",
        }

    def start(self):
        names = ("master", "volume", "filer", "s3")
        ports = [f"-{name}.port={self._first + offset}" for offset, name in enumerate(names)]
        options = ["-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={self._folder}"]
        options += ["-master.volumeSizeLimitMB=64", "-volume.max=40", "-master.raftHashicorp"]
        options += ["-master.telemetry=false", "-s3.port.iceberg=0"]
        with (self._folder / "log").open("a") as log:
            command = ["weed", "server", *options, *ports]
            self._process = subprocess.Popen(
                command,
                stdout=log,
                stderr=log,
                cwd=self._folder,
                env={**os.environ, **self.environment},
            )
        try:
            eventually(lambda: self._process.poll() is not None or self._takes_writes(), 120, 0.2)
            assert self._process.poll() is None
        except AssertionError as failure:
            failure.add_note((self._folder / "log").read_text()[-3000:])
            raise

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    def _takes_writes(self):
        """It answers some 15 s before it has a volume for anything large."""
        from obstore.exceptions import BaseError
        from obstore.store import S3Store

        config = {name.lower(): value for name, value in self.environment.items()}
        options = {"allow_http": config.pop("aws_allow_http")}
        with suppress(OSError, HTTPException, BaseError):
            # A bucket is a folder in the filer's /buckets.
            with closing(HTTPConnection("127.0.0.1", self._first + 2, timeout=5)) as filer:
                filer.request("PUT", "/buckets/fleet/made", b"made")
                filer.getresponse()
            S3Store("fleet", config=config, client_options=options).put("probe", bytes(2**20))
            return True
        return False
