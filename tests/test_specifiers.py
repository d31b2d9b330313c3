"""Kaldi's specifiers."""

import pytest

import mmfeat
from mmfeat.specifiers import Specifier, parse_specifier, read_specifier, write_specifier


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a.ark", Specifier(None, "a.ark")),
        ("s3://bucket/ark", Specifier(None, "s3://bucket/ark")),
        ("my ark data:1", Specifier(None, "my ark data:1")),
        ("copy-feats ark:a ark:- | ", Specifier(None, "copy-feats ark:a ark:- |")),
        ("ark:", Specifier("ark", "-")),
        ("ark:a,b:1", Specifier("ark", "a,b:1")),
        ("t,ark:a", Specifier("ark", "a", text=True)),
        ("ark t:a", Specifier("ark", "a", text=True)),
        ("ark,t,b:a", Specifier("ark", "a")),
        ("ark,b,t:a", Specifier("ark", "a", text=True)),
        ("scp,p,np,bg:a", Specifier("scp", "a")),
        ("scp,np,p:a", Specifier("scp", "a", permissive=True)),
        ("ark,s,cs,o:cat a |", Specifier("ark", "cat a |", once=True, sorted=True, called_sorted=True)),
        ("ark,scp,f:a,| sort -k1,1 > b", Specifier("ark", "a", "| sort -k1,1 > b", flush=True)),
        ("scp,ark:b,a", Specifier("ark", "a", "b")),
    ],
)
def test_meanings(text, expected):
    assert parse_specifier(text) == expected


@pytest.mark.parametrize("text", ["ark,ark:a,b", "ark,scp:a", "ark,x:a", "ark,scp:a,b", "ark:| cat"])
def test_what_cannot_be_read(text):
    with pytest.raises(mmfeat.UsageError):
        read_specifier(text)


@pytest.mark.parametrize("text", ["scp:a", "ark,text:a", "ark:cat |", "ark,scp:a,cat |"])
def test_what_cannot_be_written(text):
    with pytest.raises(mmfeat.UsageError):
        write_specifier(text)
