"""Audio of every encoding is on one scale, and waves from real programs' pipes are read to their end."""

import io
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from builders import ark, same, wave_record

import mmfeat
from mmfeat import kaldiio

soundfile = pytest.importorskip("soundfile")

SAMPLES = (12000 * np.sin(np.arange(20800) / 9)).astype("i2")
FFMPEG = "ffmpeg -nostdin -loglevel quiet -i a.wav"


def encoded(samples, format, subtype=None, **options):
    soundfile.write(file := io.BytesIO(), samples, 16000, subtype, format=format, **options)
    return file.getvalue()


def only_record(data, name="x", **options):
    Path(name).write_bytes(data)
    return mmfeat.open(name, **options)


@pytest.fixture
def shell():
    """Runs a command line with its output to a pipe. Its input may be a.wav or a.mp3."""
    if not all(map(shutil.which, ("sox", "ffmpeg", "lame"))):
        pytest.skip("sox, ffmpeg and lame are not all on the PATH")

    def run(command):
        return subprocess.run(command, shell=True, capture_output=True, check=True).stdout

    Path("a.wav").write_bytes(wave_record(SAMPLES, 16000))
    run("lame --quiet a.wav a.mp3")
    return run


ENCODINGS = [
    ("WAV", "PCM_U8", "i2"),
    ("WAV", "PCM_16", "i2"),
    ("WAV", "PCM_24", "f4"),
    ("WAV", "PCM_32", "f8"),
    ("WAV", "FLOAT", "f4"),
    ("WAV", "DOUBLE", "f8"),
    ("WAV", "ULAW", "i2"),
    ("WAV", "ALAW", "i2"),
    ("WAV", "IMA_ADPCM", "i2"),
    ("WAVEX", "PCM_24", "f4"),
    ("RF64", "PCM_16", "i2"),
    ("W64", "FLOAT", "f4"),
    ("FLAC", "PCM_16", "i2"),
    ("FLAC", "PCM_24", "f4"),
    ("NIST", "PCM_16", "i2"),
    ("NIST", "ULAW", "i2"),
    ("AIFF", "PCM_S8", "i2"),
    ("AIFF", "PCM_32", "f8"),
    ("AU", "PCM_16", "i2"),
    ("CAF", "PCM_16", "i2"),
    ("IRCAM", "PCM_16", "i2"),
    ("VOC", "PCM_16", "i2"),
    ("OGG", "VORBIS", "f4"),
    ("OGG", "OPUS", "f4"),
    ("MP3", "MPEG_LAYER_III", "f4"),
]


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize(("format", "subtype", "dtype"), ENCODINGS)
def test_every_encoding_is_on_the_16_bit_scale_without_loss(format, subtype, dtype, channels):
    data = encoded(np.sin(np.arange(6000 * channels) / 9).reshape(6000, -1) / 3, format, subtype)
    with soundfile.SoundFile(io.BytesIO(data)) as sound:
        expected = sound.read(sound.frames) * 32768
    store = only_record(data)
    assert store["x"].dtype == dtype
    assert np.array_equal(store["x"], expected)
    assert np.array_equal(store["x", 4000:4100], expected[4000:4100])
    assert store.info("x").meta == {"rate": 16000}


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "PCM_32", "FLOAT"])
def test_big_endian_waves(subtype):
    data = encoded(SAMPLES / 32768 if subtype == "FLOAT" else SAMPLES, "WAV", subtype, endian="BIG")
    assert np.array_equal(only_record(data)["x"], SAMPLES)


def test_a_batch_of_mixed_encodings_has_one_scale():
    subtypes = "PCM_16", "PCM_U8", "PCM_24", "PCM_32", "FLOAT", "ULAW"
    store = only_record(ark({subtype: encoded(SAMPLES / 32768, "WAV", subtype) for subtype in subtypes}))
    data, _ = store.batch(subtypes, 100, 500)
    assert np.abs(data - SAMPLES[100:600]).max() < 300


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "FLOAT", "ULAW"])
def test_the_drop_in_keeps_kaldiios_values(subtype):
    original = pytest.importorskip("kaldiio")
    wave = encoded(SAMPLES / 32768, "WAV", subtype)
    records = {"embedded": b"AUDIO\4" + struct.pack("<I", len(wave)) + wave}
    Path("a.ark").write_bytes(ark(records | ({"bare": wave} if subtype in ("PCM_U8", "PCM_16") else {})))
    for (_, ours), (_, theirs) in zip(kaldiio.load_ark("a.ark"), original.load_ark("a.ark"), strict=True):
        assert ours[0] == theirs[0]
        assert same(ours[1], theirs[1])


@pytest.mark.parametrize(
    "command",
    [
        "sox -R a.wav -t wav - speed 0.9",
        "sox -R a.wav -t wav -c 6 - tempo 1.1",
        f"{FFMPEG} -f wav -",
        f"{FFMPEG} -f wav - | sox -R -t wav - -r 8000 -t wav -",
        f"{FFMPEG} -f wav - | sox -R -t wav - -c 2 -r 44100 -t wav -",
        "lame --quiet --decode a.mp3 -",
        "lame --quiet --decode a.mp3 - | sox -R -t wav - -r 4000 -t wav -",
    ],
)
def test_a_piped_wave_is_read_to_its_end(shell, command):
    output = shell(command)
    Path("wav.scp").write_text(f"rec {command} |\n")
    samples = mmfeat.open("wav.scp", allow_pipes=True)["rec"]
    assert samples.tobytes() == output[output.index(b"data") + 8 :]
    assert same(dict(mmfeat.stream(io.BytesIO(output)))["stream"], samples)


def test_a_piped_wave_has_kaldis_samples(shell, kaldi):
    Path("wav.scp").write_text(f"a sox -R a.wav -t wav - speed 0.9 |\nb {FFMPEG} -f wav - |\n")
    kaldi("wav-copy", "scp:wav.scp", "ark:copy.ark")
    ours = mmfeat.open("wav.scp", allow_pipes=True)
    assert all(same(ours[key], samples) for key, samples in mmfeat.open("copy.ark").items())


@pytest.mark.parametrize("options", ["wav", "wav -c:a pcm_s24le", "wav -c:a pcm_f32le", "aiff", "au"])
def test_saved_output_of_a_pipe(shell, options):
    assert np.array_equal(only_record(shell(f"{FFMPEG} -f {options} -"))["x"], SAMPLES)


def test_a_piped_mu_law_wave(shell):
    samples = only_record(shell(f"{FFMPEG} -f wav -c:a pcm_mulaw -"))["x"]
    assert np.abs(samples - SAMPLES).max() < 300


@pytest.mark.parametrize(
    "command", ["lame --quiet a.wav -", f"{FFMPEG} -f mp3 -", f"{FFMPEG} -f mp3 b.mp3; cat b.mp3"]
)
def test_an_mp3_has_the_length_that_it_decodes_to(shell, command):
    store = only_record(shell(command))
    assert store.lengths[0] == len(store["x"]) >= len(SAMPLES)


@pytest.mark.parametrize(
    "command", ["lame --quiet -V4 a.wav -", f"{FFMPEG} -f flac -", f"{FFMPEG} -f wav -rf64 always -"]
)
def test_audio_that_libsndfile_would_cut_short_is_refused(shell, command):
    with pytest.raises(mmfeat.FormatError, match="not to a pipe"):
        only_record(shell(command))


def test_a_command_whose_header_overestimates_is_read_with_a_warning():
    Path("short").write_bytes(wave_record(SAMPLES)[:-200])
    Path("wav.scp").write_text("rec cat short |\n")
    with pytest.warns(mmfeat.MmfeatWarning, match="states 41600 bytes"):
        assert same(mmfeat.open("wav.scp", allow_pipes=True)["rec"], SAMPLES[:-100])


def test_flac_after_a_tag():
    tag = b"ID3\3\0\0\0\0\0\x20" + bytes(32)
    assert same(only_record(tag + encoded(SAMPLES, "FLAC"))["x"], SAMPLES)


def test_a_wave_whose_size_spells_a_binary_marker():
    samples = np.zeros((0x420020 - 36) // 2, "i2")
    assert same(only_record(wave_record(samples))["x"], samples)


@pytest.mark.parametrize("format", ["WAV", "AIFF", "AU", "NIST", "RF64", "W64"])
def test_a_cut_file_is_refused_and_salvage_keeps_its_samples(format):
    with pytest.raises(mmfeat.FormatError, match="salvage=True keeps those samples"):
        only_record(encoded(SAMPLES, format)[:-301])
    with pytest.warns(mmfeat.MmfeatWarning):
        assert same(mmfeat.open("x", salvage=True)["x"], SAMPLES[:-151])


@pytest.mark.parametrize("format", ["FLAC", "OGG", "MP3"])
def test_cut_compressed_audio_is_refused(format):
    with pytest.raises(mmfeat.FormatError, match="truncated"):
        only_record(encoded(SAMPLES, format)[:-300])["x"]


@pytest.mark.parametrize(("format", "subtype"), [("NIST", "PCM_16"), ("FLAC", "PCM_16"), ("WAV", "ULAW")])
def test_audio_files_convert_to_waves_that_kaldi_reads(kaldi, format, subtype):
    store = only_record(encoded(SAMPLES, format, subtype))
    mmfeat.convert(store, "wav.ark")
    kaldi("wav-copy", "ark:wav.ark", "ark:copy.ark")
    assert same(mmfeat.open("copy.ark")["x"], store["x"])


def test_salvage_reaches_a_cut_wave_through_an_scp():
    Path("cut.wav").write_bytes(wave_record(SAMPLES)[:-600])
    Path("wav.scp").write_text("rec cut.wav\n")
    with pytest.warns(mmfeat.MmfeatWarning, match="truncated"):
        assert mmfeat.open("wav.scp", salvage=True).lengths[0] == len(SAMPLES) - 300
    with pytest.raises(mmfeat.FormatError, match="salvage=True keeps those samples"):
        mmfeat.open("wav.scp")["rec"]


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_a_cut_ogg_is_refused(subtype):
    data = encoded(np.random.default_rng(0).uniform(-0.5, 0.5, 80_000), "OGG", subtype)
    assert only_record(data).lengths.tolist() == [80_000]
    for size in len(data) // 2, len(data) - 1, data.rfind(b"OggS"):
        with pytest.raises(mmfeat.FormatError, match="truncated"):
            only_record(data[:size], f"cut{size}")


@pytest.mark.parametrize("format", ["CAF", "W64"])
def test_a_header_that_comes_again_among_the_samples_is_refused(format):
    """As sox writes these formats to a pipe."""
    header, whole = encoded(SAMPLES[:0], format), encoded(SAMPLES, format)
    assert same(only_record(whole)["x"], SAMPLES)
    with pytest.raises(mmfeat.FormatError, match="not to a pipe"):
        only_record(header + whole, "piped")
