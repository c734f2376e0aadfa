"""The batch sizes that kernels are prepared for. Where rows are independent, a batch is padded up to the next."""


def bucket_for(batch: int) -> int:
    """1, 2, 3, 4, 6, 8, 12, 16, 24 and so on: padding wastes less than a third."""
    power = 1 << (batch - 1).bit_length()
    return power * 3 // 4 if batch <= power * 3 // 4 else power


def buckets_between(low: int, high: int) -> list[int]:
    """Batch sizes from `low` to `high`, one in each bucket."""
    batches = [min(bucket_for(low), high)]
    while batches[-1] < high:
        batches.append(min(bucket_for(batches[-1] + 1), high))
    return batches
