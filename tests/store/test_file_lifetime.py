"""When a FileStore's file goes away."""

import torch.distributed as dist


def test_file_goes_with_the_last_user(tmp_path):
    path = tmp_path / "store"
    first, second = dist.FileStore(str(path), 2), dist.FileStore(str(path), 2)
    assert first.path == str(path)
    first.set("key", "value")
    del first
    assert second.check(["key"])
    del second
    assert not path.exists()


def test_file_stays_for_a_user_who_has_yet_to_come(tmp_path):
    path = tmp_path / "store"
    first = dist.FileStore(str(path), 2)
    first.set("key", "value")
    del first
    second = dist.FileStore(str(path), 2)
    assert second.check(["key"])
    del second
    assert not path.exists()


def test_file_stays_if_the_number_of_users_is_open(tmp_path):
    path = str(tmp_path / "store")
    dist.FileStore(path).set("key", "value")
    assert dist.FileStore(path).check(["key"])
