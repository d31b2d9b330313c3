"""Reading from a real MinIO and a real web server, both behind a relay that counts requests and causes faults."""

import contextlib
import errno
import gzip
import itertools
import json
import multiprocessing
import os
import pickle
import shutil
import threading
import traceback
import uuid
from pathlib import Path

import builders as b
import numpy as np
import pytest
import servers
from builders import reals, same, write_ark

import mmfeat
from mmfeat.cli import main
from mmfeat.storage.gzip import forget_blocks

s3fs = pytest.importorskip("s3fs")

ARRAYS = {f"u{i:02}": reals(200 + i, 80, seed=i) for i in range(24)}


@pytest.fixture(autouse=True)
def no_other_host(monkeypatch):
    for name in [
        name for name in os.environ if name.startswith(("AWS_", "FSSPEC_")) or "proxy" in name.lower()
    ]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG":
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setattr("mmfeat.storage.clients.PAUSES", (0, 0, 0))


@pytest.fixture(scope="module")
def minio_port(tmp_path_factory):
    if not shutil.which("minio"):
        pytest.skip("MinIO is not on the PATH")
    with servers.reserved_port() as port, servers.minio(tmp_path_factory.mktemp("minio"), port):
        yield port


class Site:
    """A bucket or a served folder, which has the files of the local folder `site` once they are uploaded."""

    def __init__(self, relay, url, settings, direct=None):
        self.relay, self.url, self.settings, self.direct = relay, url, settings, direct
        self.counting = relay.counting

    def upload(self):
        for path in Path("site").rglob("*") if self.direct else ():
            if path.is_file() and path.suffix != ".mmidx":
                self.direct.pipe_file(f"{self.url}/{path.relative_to('site')}", path.read_bytes())

    def delete(self, name):
        os.unlink(f"site/{name}")
        if self.direct:
            self.direct.rm_file(f"{self.url}/{name}")

    def open(self, name, **options):
        return mmfeat.open(f"{self.url}/{name}", storage_options=self.settings, **options)

    def index(self, name, **options):
        return mmfeat.index(f"{self.url}/{name}", storage_options=self.settings, **options)


@pytest.fixture
def s3(minio_port, no_other_host):
    os.makedirs("site", exist_ok=True)
    keys, bucket = {"key": servers.KEY, "secret": servers.SECRET}, uuid.uuid4().hex
    direct = s3fs.S3FileSystem(
        endpoint_url=f"http://127.0.0.1:{minio_port}", use_listings_cache=False, **keys
    )
    direct.mkdir(bucket)
    with servers.Relay(minio_port) as relay:
        yield Site(relay, f"s3://{bucket}", keys | {"endpoint_url": relay.url}, direct)


@pytest.fixture
def web(tmp_path):
    os.makedirs("site", exist_ok=True)
    with servers.web_server(tmp_path / "site") as port, servers.Relay(port) as relay:
        yield Site(relay, relay.url, {})


@pytest.fixture(params=["s3", "web"])
def site(request):
    return request.getfixturevalue(request.param)


def put_corpus(site, prefix=""):
    """Six archives in data/, and an scp that names them with the prefix."""
    os.makedirs("site/data")
    lines = ""
    for i in range(6):
        write_ark(f"site/data/{i}.ark", dict(list(ARRAYS.items())[4 * i : 4 * i + 4]), "part.scp")
        lines += Path("part.scp").read_text().replace("site/data/", prefix)
    Path("site/data/feats.scp").write_text(lines)
    site.upload()


def holds(store, arrays=ARRAYS):
    return list(store) == list(arrays) and all(same(value, arrays[key]) for key, value in store.items())


def new_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / uuid.uuid4().hex))


# What can be read.


@pytest.mark.parametrize("name", ["data/feats.scp", "data/*.ark", "data", "data/", "**/[0-5].ark"])
def test_a_list_a_glob_and_a_folder(site, name):
    put_corpus(site)
    assert holds(site.open(name))


def test_kaldis_compressed_archive_plain_and_gzipped(site, kaldi):
    write_ark("plain.ark", {f"u{i}": reals(900, 80, seed=i) for i in range(40)})
    kaldi("copy-feats", "--compress=true", "ark:plain.ark", "ark,scp:site/a.ark,a.scp")
    Path("site/a.gz").write_bytes(gzip.compress(Path("site/a.ark").read_bytes(), 1))
    Path("site/gz.scp").write_text(Path("a.scp").read_text().replace("site/a.ark", "a.gz"))
    site.upload()
    expected = dict(mmfeat.stream("site/a.ark"))
    site.index("gz.scp")
    for name in "a.ark", "a.gz", "gz.scp":
        assert holds(site.open(name), expected)
        assert holds(dict(mmfeat.stream(f"{site.url}/{name}", storage_options=site.settings)), expected)


def test_names_that_a_url_must_escape(site):
    os.mkdir("site/my data")
    arrays = {"100% é": reals(3, 2), "a b#1": reals(4, 2)}
    for name, array in arrays.items():
        np.save(f"site/my data/{name}.npy", array)
    Path("site/a.scp").write_text("a my data/100% é.npy\nb my data/a b#1.npy\n")
    site.upload()
    assert holds(site.open("a.scp"), dict(zip("ab", arrays.values(), strict=True)))
    assert holds(site.open("my data/"), arrays)


def test_a_data_folder_as_a_join_and_in_the_commands(site, capfd):
    os.mkdir("site/x")
    put_corpus(site)
    Path("site/data/utt2spk").write_text("".join(f"{key} anna\n" for key in ARRAYS))
    Path("site/x/empty.ark").touch()
    site.upload()
    assert mmfeat.open_joined(f"{site.url}/data", storage_options=site.settings)["u03"]["utt2spk"] == "anna"
    assert len(site.open("x/empty.ark")) == 0
    scp, flags = f"scp:{site.url}/data/feats.scp", ["--storage-options", json.dumps(site.settings)]
    assert not main(["verify", scp, *flags])
    assert not main(["convert", scp, "copy.ark", *flags])
    assert holds(mmfeat.open("copy.ark"))
    assert not main(["stats", scp, "--by", f"{site.url}/data/utt2spk", *flags])
    assert "speaker anna" in capfd.readouterr().out


def test_statistics_in_text_at_a_url(site):
    os.makedirs("site", exist_ok=True)
    Path("site/global_cmvn").write_text('{"mean_stat": [6], "var_stat": [20], "frame_num": 2}')
    site.upload()
    assert mmfeat.load_stats(f"{site.url}/global_cmvn", storage_options=site.settings).mean == [3]


def test_any_other_file_system_of_fsspec():
    import fsspec

    memory, url = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"
    write_ark("a.ark", ARRAYS)
    memory.pipe_file(f"{url}/d/a.ark", Path("a.ark").read_bytes())
    store = mmfeat.index(f"{url}/d/*.ark")
    assert holds(store)
    assert holds(mmfeat.open(f"file://{os.getcwd()}/a.ark"))
    memory.pipe_file(f"{url}.ark", Path("a.ark").read_bytes())
    assert holds(mmfeat.open(f"{url}.ark"))
    memory.pipe_file(f"{url}/d/a.ark", Path("a.ark").read_bytes()[:-1] + b"x")
    with pytest.raises(mmfeat.StaleIndexError):
        store["u05"]


def test_local_and_remote_files_in_one_store(web):
    write_ark("site/a.ark", {"u00": ARRAYS["u00"]})
    write_ark("b.ark", {"u01": ARRAYS["u01"]})
    for _ in range(2):
        assert holds(mmfeat.open([f"{web.url}/a.ark", "b.ark"]), {key: ARRAYS[key] for key in ("u00", "u01")})


@pytest.mark.parametrize("name", ["npy.tar", "lilcom.tar.gz", "stored.zip", "deflated.zip"])
def test_shards(site, name):
    case = b.BY_NAME[name]
    Path("site", name).write_bytes(case.data)
    site.upload()
    assert holds(site.open(name), case.values)
    joined = mmfeat.open_joined(f"{site.url}/{name}", intersect=True, storage_options=site.settings)
    assert next(iter(joined)) == next(iter(case.values))


def test_a_lhotse_manifest(site):
    stream, expected = (b.DATA / "sample.llc").read_bytes(), np.load(b.DATA / "sample.llc.npy")
    Path("site/a.lca").write_bytes(2 * stream)
    Path("site/feats.jsonl").write_text(
        '{"recording_id": "a", "num_frames": 12, "num_features": 4, "storage_type": "lilcom_chunky", '
        f'"storage_path": "a.lca", "storage_key": "{len(stream)},{len(stream)}"}}'
    )
    site.upload()
    assert same(site.open("feats.jsonl")["a", 2:5], expected[2:5])


def test_tar_members_and_a_manifest(site):
    import tarfile

    os.mkdir("site/m")
    cuts = []
    with tarfile.open("site/a.tar", "w") as archive:
        for key, array in ARRAYS.items():
            np.save(f"site/m/{key}.npy", array)
            archive.add(f"site/m/{key}.npy", f"{key}.fbank.npy")
            where = {
                "storage_type": "numpy_files",
                "storage_path": f"{site.url}/m",
                "storage_key": f"{key}.npy",
            }
            extent = {"start": 0, "duration": len(array) / 100}
            shape = {"type": "fbank", "num_frames": len(array), "num_features": 80, "frame_shift": 0.01}
            features = shape | {"sampling_rate": 16000} | extent | where
            cuts.append({"id": key, **extent, "channel": 0, "features": features, "type": "MonoCut"})
    Path("site/cuts.jsonl").write_text("".join(json.dumps(cut) + "\n" for cut in cuts))
    site.upload()
    assert holds(site.open("cuts.jsonl"))
    assert same(
        mmfeat.open_joined(f"{site.url}/a.tar", storage_options=site.settings)["u03"]["fbank.npy"],
        ARRAYS["u03"],
    )
    store = site.open("a.tar")
    with site.counting() as requests:
        assert same(store["u03", 50:60], ARRAYS["u03"][50:60])
    assert len(requests) == 1
    with site.counting() as requests, pytest.raises(mmfeat.UsageError, match="allow_remote=True"):
        mmfeat.open("site/cuts.jsonl", storage_options=site.settings)["u00"]
    assert requests == []


# The number of requests.


@pytest.mark.parametrize("name", ["a.ark", "a.scp"])
def test_a_record_or_a_crop_is_one_request(site, name):
    records = {"first": reals(99, 80), "fm": reals(9000, 80), "cm": b.compressed_record(1, 20_000, 80)[0]}
    write_ark("site/a.ark", records | {"cm2": b.compressed_record(2, 3000, 80)[0]}, "a.scp")
    Path("site/a.scp").write_text(Path("a.scp").read_text().replace("site/", ""))
    site.upload()
    site.index(name)
    store, local = site.open(name), mmfeat.open("a.scp")
    reads = [
        lambda store: store["fm"],
        lambda store: store["fm", 8000:8200],
        lambda store: store.read("fm", 8000, 8200),
        lambda store: store["cm"],
        lambda store: store["cm", 9000:9200],
        lambda store: store["cm2", 500:700],
    ]
    for read in reads:
        with site.counting() as requests:
            assert same(read(store), read(local))
        assert len(requests) == 1
    with site.counting() as requests:
        store["fm", 8000:8200]
    assert requests[0].nbytes == 200 * 80 * 4


def test_a_line_that_was_never_indexed_is_one_request(site):
    put_corpus(site)
    store = site.open("data/feats.scp")
    store["u00"]
    with site.counting() as requests:
        assert same(store["u02"], ARRAYS["u02"])
    assert len(requests) == 1


def test_a_scan_and_a_pass_use_few_requests(site):
    arrays = {f"u{i}": reals(300, 80, seed=i) for i in range(120)}
    write_ark("site/a.ark", arrays)
    site.upload()
    with site.counting() as scan:
        store = site.open("a.ark")
    with site.counting() as one_pass:
        assert holds(store, arrays)
    with site.counting() as streamed:
        assert holds(dict(mmfeat.stream(f"{site.url}/a.ark", storage_options=site.settings)), arrays)
    assert len(scan) <= 20
    assert len(one_pass) == 2
    assert len(streamed) <= 20


def test_a_batch_has_its_requests_in_flight_together(site):
    put_corpus(site)
    store, keys = site.index("data/feats.scp"), list(ARRAYS)[1::4]
    site.relay.faults = itertools.repeat(barrier := threading.Barrier(len(keys)))
    batch, _ = store.batch(keys, 100, 50)
    assert not barrier.broken
    assert same(batch, np.stack([ARRAYS[key][100:150] for key in keys]))


@pytest.mark.parametrize("is_indexed", [True, False])
def test_prefetch_does_not_wait_and_spares_the_later_requests(site, is_indexed):
    put_corpus(site)
    store, keys = (site.index if is_indexed else site.open)("data/feats.scp"), ["u09", "u01", "u02", "u18"]
    for key in "u00", "u08", "u16":
        store[key]
    site.relay.faults = itertools.repeat(gate := threading.Event())
    with site.counting() as requests:
        with site.counting() as answered:
            store.prefetch(keys)
        gate.set()
        batch, _ = store.batch(keys, 0, 200)
    assert answered == []
    assert len(requests) == 3
    assert same(batch, np.stack([ARRAYS[key][:200] for key in keys]))


def test_a_batch_of_prefetched_embeddings_makes_no_request(web):
    vectors = {f"u{i:04}": reals(512, seed=i) for i in range(2000)}
    write_ark("site/vectors.ark", vectors)
    store, keys = web.open("vectors.ark"), list(vectors)[300::7]
    with web.counting() as requests:
        store.prefetch(keys)
        assert same(store.batch(keys)[0], np.stack([vectors[key] for key in keys]))
    assert len(requests) == 1


def test_prefetched_bytes_are_bounded(web, monkeypatch):
    monkeypatch.setattr("mmfeat.storage.ahead.MAX_BYTES", 100_000)
    put_corpus(web)
    store = web.index("data/feats.scp")
    for key in ARRAYS:
        store.prefetch([key])
        store[key]
    with web.counting() as requests:
        assert same(store["u23"], ARRAYS["u23"])
        assert same(store["u22"], ARRAYS["u22"])
    assert len(requests) == 1


@pytest.mark.parametrize("name", ["data/feats.scp", "data/*.ark"])
def test_another_machine_takes_the_sidecar_from_the_bucket(s3, name, monkeypatch, tmp_path):
    put_corpus(s3)
    s3.index(name)
    new_machine(monkeypatch, tmp_path)
    with s3.counting() as first:
        assert s3.open(name).lengths.tolist() == list(map(len, ARRAYS.values()))
    with s3.counting() as second:
        s3.open(name)
    assert [request for request in first if request.path.endswith(".ark")] == []
    assert len(second) <= 3


def test_the_sidecar_of_what_cannot_be_written_stays_in_a_private_cache(site):
    put_corpus(site)
    site.relay.is_read_only = True
    site.index("data/0.ark")
    with site.counting() as requests:
        assert len(site.open("data/0.ark")) == 4
    assert sum(request.nbytes for request in requests) <= 2 * 8192
    modes = [path.stat().st_mode & 0o777 for path in Path(os.environ["XDG_CACHE_HOME"]).rglob("*.mmidx")]
    assert modes == [0o600]


def test_a_damaged_or_stale_sidecar_in_the_bucket_is_not_believed(s3, monkeypatch, tmp_path):
    put_corpus(s3)
    s3.index("data/0.ark")
    write_ark("site/data/0.ark", ARRAYS)
    s3.upload()
    new_machine(monkeypatch, tmp_path)
    assert holds(s3.open("data/0.ark"))
    s3.direct.pipe_file(f"{s3.url}/data/0.ark.mmidx", b"MMFEATIX")
    new_machine(monkeypatch, tmp_path)
    assert holds(s3.open("data/0.ark"))


# Bad conditions.


def replace_first_archive(site):
    write_ark("site/data/0.ark", {key: -ARRAYS[key] for key in list(ARRAYS)[:4]})
    site.upload()


@pytest.mark.parametrize("opening", ["open", "index"])
@pytest.mark.parametrize("name", ["data/0.ark", "data/feats.scp"])
def test_a_replaced_or_deleted_object_is_stale(site, name, opening):
    put_corpus(site)
    store = getattr(site, opening)(name)
    replace_first_archive(site)
    with pytest.raises(mmfeat.StaleIndexError, match=r"0\.ark: the file has changed"):
        store["u01", 50:60]
    store = site.open(name)
    assert same(store["u01"], -ARRAYS["u01"])
    site.delete("data/0.ark")
    with pytest.raises(mmfeat.StaleIndexError, match="deleted"):
        store["u02"]


@pytest.mark.parametrize("hidden", [("etag",), ("etag", "last-modified")])
def test_a_server_with_no_etag(web, hidden):
    web.relay.hidden_headers = hidden
    Path("site/utt2spk").write_text("a anna\n")
    assert list(web.open("utt2spk")) == ["a"]
    Path("site/utt2spk").write_text("b anna\n")
    assert list(web.open("utt2spk")) == ["b"]


def test_a_gzip_object_that_fails_or_is_replaced(site):
    arrays = {f"u{i}": reals(2000, 80, seed=i) for i in range(6)}
    write_ark("a.ark", arrays)
    Path("site/a.ark.gz").write_bytes(gzip.compress(Path("a.ark").read_bytes(), 1))
    site.upload()
    store = site.open("a.ark.gz")
    forget_blocks()  # What the scan inflated would be served with no request.
    site.relay.faults = itertools.repeat(503)
    with pytest.raises(mmfeat.FileError, match="503"):
        store["u3"]
    site.relay.faults = iter(())
    assert same(store["u3"], arrays["u3"])
    Path("site/a.ark.gz").write_bytes(gzip.compress(Path("a.ark").read_bytes(), 0))
    site.upload()
    with pytest.raises(mmfeat.StaleIndexError):
        store["u5"]


def test_a_missing_key_or_bucket(s3):
    with pytest.raises(mmfeat.MissingFileError, match="key does not exist"):
        s3.open("a.ark")
    with pytest.raises(mmfeat.MissingFileError, match="bucket does not exist"):
        mmfeat.open("s3://absent/a.ark", storage_options=s3.settings)
    with pytest.raises(mmfeat.MissingFileError, match="no file matches"):
        s3.open("*.ark")


def test_refused_credentials(s3):
    put_corpus(s3)
    s3.settings = s3.settings | {"secret": "mistaken"}
    with s3.counting() as requests, pytest.raises(mmfeat.FileError, match="access is refused") as raised:
        s3.open("data/0.ark")
    assert len(requests) == 1
    assert "mistaken" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("fault", [503, 500, 429, "cut"])
def test_a_fault_that_passes_is_retried_and_one_that_stays_is_an_error(site, fault):
    put_corpus(site)
    site.relay.faults = iter([fault, None, fault, fault])
    store = site.open("data/*.ark")
    site.relay.faults = iter([fault] * 3)
    assert same(store["u05"], ARRAYS["u05"])
    site.relay.faults = itertools.repeat(fault)
    with pytest.raises(mmfeat.FileError, match=r"1\.ark: cannot read it.*after 4 attempts"):
        store["u05"]
    with pytest.raises(mmfeat.FileError):
        site.open("data/*.ark")


@pytest.mark.parametrize("status", [202, 204, 302])
def test_an_answer_that_is_not_the_file_is_no_empty_archive(web, status):
    put_corpus(web)
    web.relay.faults = itertools.repeat(status)
    with pytest.raises(mmfeat.FileError, match=f"HTTP {status}"):
        web.open("data/0.ark")


@pytest.mark.parametrize("of_session", [False, True])
def test_headers_do_not_follow_a_redirect_to_another_host(web, of_session):
    put_corpus(web)
    settings = {"headers": {"X-Api-Key": servers.SECRET}}
    with servers.Relay(web.relay.upstream) as first:
        first.faults = itertools.repeat(f"{web.url}/data/0.ark")
        options = {"client_kwargs": settings} if of_session else settings
        assert len(mmfeat.open(f"{first.url}/a.ark", storage_options=options)) == 4
    assert all("X-Api-Key" in request.headers for request in first.requests)
    assert not any("X-Api-Key" in request.headers for request in web.relay.requests)


def test_the_commands_read_keys_and_a_frame_shift_from_urls(web, capfdbinary):
    put_corpus(web)
    Path("site/data/frame_shift").write_text("0.03\n")
    Path("site/keys").write_text("u01\n")
    assert not main(["convert", f"{web.url}/data/feats.scp", "one.ark", "--keys", f"{web.url}/keys"])
    assert list(mmfeat.open("one.ark")) == ["u01"]
    assert not main(["info", f"{web.url}/data/feats.scp", "--json"])
    hours = sum(map(len, ARRAYS.values())) * 0.03 / 3600
    assert json.loads(capfdbinary.readouterr().out)["hours"] == pytest.approx(hours)
    web.relay.refused = "frame_shift"
    assert not main(["info", f"{web.url}/data/feats.scp", "--json"])
    assert json.loads(capfdbinary.readouterr().out)["hours"] == pytest.approx(hours / 3)


def test_a_server_that_stalls(site, monkeypatch):
    monkeypatch.setattr("mmfeat.storage.clients.SILENCE_SECONDS", 0.1)
    # Clients are kept by address, and a later test that gets the same port must not get this impatient one.
    monkeypatch.setattr("mmfeat.storage.clients._clients", {})
    site.relay.faults = itertools.repeat("stall")
    with pytest.raises(mmfeat.FileError, match="does not answer"):
        site.open("a.ark")


def test_a_server_that_ignores_range(web):
    write_ark("site/a.ark", ARRAYS)
    store = web.open("a.ark")
    web.relay.faults = itertools.repeat("no range")
    assert same(store["u02"], ARRAYS["u02"])
    with pytest.raises(mmfeat.FileError, match="ignores Range"):
        store["u23"]


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO])
def test_a_mount_that_fails_once_or_for_good(monkeypatch, code):
    write_ark("a.ark", ARRAYS)
    store = mmfeat.open("a.ark")

    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("mmfeat.storage.local.pread", fail)
    assert same(store.read("u03", 0, 5), ARRAYS["u03"][:5])
    monkeypatch.setattr("mmfeat.storage.local.preadv", fail)
    with pytest.raises(mmfeat.FileError, match=os.strerror(code)):
        store.read("u03")
    with monkeypatch.context() as patch, pytest.raises(mmfeat.FileError, match=os.strerror(code)):
        patch.setattr(os, "stat", fail)
        mmfeat.open("a.ark")


# Data must not make us contact a host, and credentials stay hidden.


def test_a_url_in_a_local_list_needs_permission(site):
    put_corpus(site, f"{site.url}/data/")
    store = mmfeat.open("site/data/feats.scp", storage_options=site.settings)
    with pytest.raises(mmfeat.UsageError, match="allow_remote=True"):
        store["u00"]
    assert site.relay.requests == []
    assert holds(mmfeat.index("site/data/feats.scp", storage_options=site.settings, allow_remote=True))
    with site.counting() as requests, pytest.raises(mmfeat.UsageError, match="allow_remote=True"):
        mmfeat.open("site/data/feats.scp", storage_options=site.settings).batch(["u00", "u09"])
    assert requests == []


def test_a_remote_list_may_name_its_own_host_but_no_other(s3, web):
    put_corpus(s3, f"{s3.url}/data/")
    assert holds(s3.open("data/feats.scp"))
    with s3.counting() as requests, pytest.raises(mmfeat.UsageError, match="allow_remote=True"):
        mmfeat.open(f"{web.url}/data/feats.scp", storage_options={"s3": s3.settings})["u00"]
    assert requests == []
    assert holds(
        mmfeat.open(f"{web.url}/data/feats.scp", storage_options={"s3": s3.settings}, allow_remote=True)
    )


def test_a_name_cannot_chain_to_another_host(s3, web):
    Path("site/a.scp").write_text(f"u x::{web.url}/a.ark:2\nv {s3.url}/x::{web.url}/a.ark:2\n")
    s3.upload()
    for key in "uv":
        with pytest.raises(mmfeat.Error):
            s3.open("a.scp")[key]
    assert web.relay.requests == []


def test_a_location_that_is_a_url_is_not_followed(web):
    from mmfeat import kaldiio

    with pytest.raises(mmfeat.UsageError, match="not followed"):
        kaldiio.load_mat(f"{web.url}/a.ark:4")
    assert web.relay.requests == []


def test_root_may_be_a_url(site):
    put_corpus(site, "/export/old/data/")
    with pytest.raises(mmfeat.MissingFileError, match="root="):
        site.open("data/feats.scp")["u00"]
    assert holds(site.open("data/feats.scp", root=site.url))
    assert holds(mmfeat.open("site/data/feats.scp", root=f"{site.url}/data", storage_options=site.settings))


def everything_shown(store):
    cached = list(Path(os.environ["XDG_CACHE_HOME"]).rglob("*.mmidx"))
    with pytest.raises(KeyError) as raised:
        store["absent"]
    return repr([store, store.info("u00"), raised.value, cached, [path.read_bytes() for path in cached]])


def test_no_credential_is_shown_or_saved(s3):
    put_corpus(s3)
    assert servers.SECRET not in everything_shown(s3.index("data/feats.scp"))
    signer = s3fs.S3FileSystem(**s3.settings)
    signed = [signer.url(f"{s3.url}/data/{i}.ark") for i in range(6)]
    with_password = f"{signed[0].replace('//', '//anna:' + servers.SECRET + '@').partition('?')[0]}"
    assert holds(mmfeat.index(signed))
    assert "Signature" not in everything_shown(mmfeat.index(signed[0])) + everything_shown(
        mmfeat.open(signed)
    )
    with pytest.raises(mmfeat.Error) as raised:
        mmfeat.open(with_password)
    assert servers.SECRET not in str(raised.value)


# Other processes.


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_loaders_workers(s3, method):
    torch = pytest.importorskip("torch")
    from mmfeat.torch import Dataset, collate

    put_corpus(s3)
    store = s3.index("data/feats.scp")
    store.prefetch(ARRAYS)
    context = multiprocessing.get_context(method)
    loader = torch.utils.data.DataLoader(
        Dataset(store), 8, collate_fn=collate, num_workers=1, multiprocessing_context=context, timeout=120
    )
    rows = [
        (key, data[:length].numpy().copy())
        for batch in loader
        for key, data, length in zip(batch["keys"], batch["data"], batch["lengths"], strict=True)
    ]
    assert holds(dict(rows))
    assert holds(pickle.loads(pickle.dumps(store)))


def test_the_jobs_on_a_dask_cluster(s3):
    distributed = pytest.importorskip("distributed")
    arrays = {f"u{i:03}": reals(5 + i % 7, 8, seed=i) for i in range(900)}
    for i in range(3):
        write_ark(f"site/{i}.ark", dict(list(arrays.items())[300 * i : 300 * i + 300]), f"{i}.scp")
    Path("site/a.scp").write_text(
        "".join(Path(f"{i}.scp").read_text() for i in range(3)).replace("site/", "")
    )
    s3.upload()
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
    )
    with cluster, distributed.Client(cluster, set_as_default=False) as client:
        executor = client.get_executor(pure=False)
        assert holds(s3.index("*.ark", executor=executor), arrays)
        store = s3.index("a.scp", executor=executor)
        with s3.counting() as requests:
            stats = mmfeat.stats(store, executor=executor)
        mmfeat.convert(store, "out.ark", scp="out.scp", split=3, executor=executor)
        with contextlib.chdir("site"):  # The workers stay where they are.
            Path("cut.ark").write_bytes(Path("0.ark").read_bytes()[:-1])
            line = (
                f"index ark:1.ark cut.a*k --salvage --index-dir here --scheduler {cluster.scheduler_address}"
            )
            assert (
                "only the 299 records"
                in b.python(f"from mmfeat.cli import main; main({line.split()})").stderr
            )
            assert len(os.listdir("here")) == 2
    assert np.allclose(stats.mean, np.concatenate(list(arrays.values())).mean(0, np.float64))
    assert holds(mmfeat.open("out.scp"), arrays)
    # Each of the four shards checks the scp. None lists the bucket or fetches a sidecar.
    others = [request.path.rpartition("/")[2] for request in requests if not request.path.endswith(".ark")]
    assert others == ["a.scp"] * 4
