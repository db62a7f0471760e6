import numpy as np
import pytest
import torch

from lightning_pcaug.atomic import check_output_paths, create_file, create_text_file, replace_file
from tests.disk import limit_file_size


def test_an_existing_path_is_refused_before_writing(tmp_path):
    (tmp_path / "notes.md").write_text("mine")
    (tmp_path / "link").symlink_to("absent")
    for name in "notes.md", "link":
        with pytest.raises(FileExistsError, match=f"{name} exists"):
            create_file(tmp_path / name)
    assert (tmp_path / "notes.md").read_text() == "mine"


def test_a_file_created_during_the_work_is_kept(tmp_path):
    path = tmp_path / "notes.md"
    with pytest.raises(FileExistsError, match="exists"), create_file(path) as file:  # noqa: PT012
        file.write(b"output")
        path.write_text("mine")
    assert path.read_text() == "mine"
    assert list(tmp_path.iterdir()) == [path]


def test_unusable_output_paths_are_refused(tmp_path):
    (tmp_path / "file").touch()
    check_output_paths(tmp_path / "a" / "b.csv", None, tmp_path / "c.csv")
    with pytest.raises(NotADirectoryError, match="file is not a directory"):
        check_output_paths(tmp_path / "file" / "a" / "b.csv")
    with pytest.raises(ValueError, match="two outputs"):
        check_output_paths(tmp_path / "a.csv", tmp_path / "b" / ".." / "a.csv")


@pytest.mark.parametrize("open_output", [create_file, replace_file])
@pytest.mark.parametrize(
    "write",
    [
        lambda file: file.write(bytes(2000)),
        lambda file: np.savez(file, np.zeros(100_000)),
        lambda file: torch.save(torch.zeros(100_000), file),
    ],
)
def test_a_full_disk_leaves_no_file_and_the_error_names_the_path(tmp_path, open_output, write):
    path = tmp_path / "output"
    with pytest.raises(OSError, match="output'"), limit_file_size(1000), open_output(path) as file:
        write(file)
    assert not list(tmp_path.iterdir())


def test_only_csv_text_has_a_byte_order_mark(tmp_path):
    for name in "a.csv", "a.md":
        with create_text_file(tmp_path / name) as file:
            file.write("椅子\r\n")
    assert (tmp_path / "a.csv").read_bytes() == "椅子\r\n".encode("utf-8-sig")
    assert (tmp_path / "a.md").read_bytes() == "椅子\r\n".encode()
