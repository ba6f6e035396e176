"""Atomicity violation (check, then create) between DataLoader workers.

The dataset makes its cache folder on first use. Two workers can both find it
missing, and the slower one raises FileExistsError.

Source: meta-pytorch/data#1186 (also Project-MONAI/MONAI#2374)
Start method: fork
Window: test_dataloader_cache_dir.py: if not os.path.exists(self.cache):
Window: test_dataloader_cache_dir.py: os.makedirs(self.cache, exist_ok=self.exist_ok)
Forced by: holding one worker before `os.makedirs` until the other has made the folder.
"""

import os

from torch.utils.data import DataLoader, Dataset


class CachedSquares(Dataset):
    def __init__(self, cache, exist_ok):
        self.cache = cache
        self.exist_ok = exist_ok

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if not os.path.exists(self.cache):
            os.makedirs(self.cache, exist_ok=self.exist_ok)
        (self.cache / f"{index}.txt").write_text(str(index**2))
        return index**2


def run(cache, exist_ok):
    loader = DataLoader(
        CachedSquares(cache, exist_ok),
        batch_size=None,
        num_workers=2,
        multiprocessing_context="fork",
        timeout=20,
    )
    batches = iter(loader)
    try:
        assert list(batches) == [0, 1, 4, 9]
    finally:
        batches._shutdown_workers()  # or a failure's traceback keeps the workers alive


def test_racy(tmp_path):
    run(tmp_path / "cache", exist_ok=False)


def test_fixed(tmp_path):
    run(tmp_path / "cache", exist_ok=True)
