"""Replacing a file whole, for the same readers."""

import errno
import os
import struct
from pathlib import Path

import pytest

from mmfeat.atomic import replacing

as_root = pytest.mark.skipif(os.getuid() != 0, reason="it gives files to other groups")


def data(name, mode, group=-1):
    Path(name).write_bytes(b"old")
    os.chown(name, -1, group)
    os.chmod(name, mode)
    return name


def mode_of(name):
    return os.stat(name).st_mode & 0o777


def refuse(*args):
    raise PermissionError(errno.EPERM, "Operation not permitted")


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_a_replacement_keeps_the_mode(mode):
    with replacing(data("a", mode)) as file:
        assert mode_of(file.name) == mode
    assert mode_of("a") == mode


@as_root
def test_the_group_of_the_most_private_data_is_kept():
    with replacing("new", like=[data("a", 0o644, 555), data("b", 0o440, 777)]):
        pass
    assert (os.stat("new").st_gid, mode_of("new")) == (777, 0o640)


@as_root
def test_data_of_two_groups_is_shared_with_neither():
    with replacing("new", like=[data("a", 0o640, 555), data("b", 0o640, 777)]):
        pass
    assert mode_of("new") == 0o600


@as_root
@pytest.mark.parametrize(("mode", "expected"), [(0o640, 0o600), (0o604, 0o600), (0o664, 0o644)])
def test_a_group_that_cannot_be_kept_admits_nobody_new(monkeypatch, mode, expected):
    monkeypatch.setattr(os, "fchown", refuse)
    with replacing("new", like=[data("a", mode, 777)]):
        pass
    assert mode_of("new") == expected


def test_an_access_control_list_is_kept():
    # The owner and user 777 may read. The group may not, though the mode shows the mask in its place.
    entries = [(1, 6, -1), (2, 4, 777), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(data("a", 0o600), "system.posix_acl_access", acl)
    except (OSError, AttributeError):
        pytest.skip("no access control lists here")
    with replacing("a"):
        pass
    assert os.getxattr("a", "system.posix_acl_access") == acl


@pytest.mark.parametrize("has_links", [True, False])
def test_a_name_can_be_taken_only_if_it_is_free(monkeypatch, has_links):
    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    with replacing("a", if_absent=True) as second:
        second.write(b"second")
        with replacing("a", if_absent=True) as first:
            first.write(b"first")
    assert (first.published, second.published) == (True, False)
    assert Path("a").read_bytes() == b"first"
    assert not list(Path().glob(".*.tmp"))
