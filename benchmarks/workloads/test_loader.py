"""A correct test of a DataLoader with workers."""

from torch.utils.data import DataLoader


def test_loader():
    loader = DataLoader(list(range(100)), batch_size=4, num_workers=2)
    assert [number for batch in loader for number in batch.tolist()] == list(range(100))
