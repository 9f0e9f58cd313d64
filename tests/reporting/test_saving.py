import errno
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import causalgraph as cg
from causalgraph.reporting.saving import save

posix = pytest.mark.skipif(os.name != "posix", reason="needs modes, links and pipes")


@pytest.mark.parametrize("overwrite", [True, False])
def test_a_full_disk_leaves_no_file_and_no_folder(tmp_path, monkeypatch, overwrite):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(cg.CausalGraphError, match="Free some space"):
        save({tmp_path / "new" / "deeper" / "a.txt": "text"}, overwrite)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a" * 300, "a" * 300 + "/b", "a/" * 3000 + "b", "a\0b"], ids=len)
def test_an_impossible_path_leaves_the_other_files_unwritten(tmp_path, name):
    with pytest.raises(cg.CausalGraphError, match="Cannot write"):
        save({tmp_path / "out" / "first": "1", tmp_path / "out" / name: "2"})
    assert not list(tmp_path.iterdir())


@posix
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_replaced_file_keeps_its_mode_and_its_link(tmp_path, mode):
    file, link = tmp_path / "file", tmp_path / "link"
    file.write_text("old")
    file.chmod(mode)
    link.symlink_to(file)
    save({link: "new"})
    assert link.is_symlink()
    assert (file.read_text(), stat.S_IMODE(file.stat().st_mode)) == ("new", mode)


@posix
def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        save({pipe: "text"})
        assert reader.read() == "text"


@posix
@pytest.mark.parametrize("arguments", ["--help", "identify 't -> y' -t t -y y"])
@pytest.mark.parametrize("redirection", [">&-", "1<file"])
def test_standard_output_that_cannot_be_written(tmp_path, arguments, redirection):
    Path(tmp_path, "file").touch()
    command = f"'{sys.executable}' -m causalgraph {arguments} {redirection}"
    done = subprocess.run(command, shell=True, cwd=tmp_path, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("Error: Cannot print") and done.stderr.count("\n") == 1
