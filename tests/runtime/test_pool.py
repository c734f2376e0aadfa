from graphkiln.runtime.pool import Pool


def counting():
    sizes = []
    return Pool(lambda nbytes: sizes.append(nbytes) or memoryview(bytearray(nbytes))), sizes


def test_a_block_is_lent_again_only_once_it_is_dropped():
    pool, sizes = counting()
    first, second = pool.lend(100), pool.lend(20)
    assert (len(first), len(second), sizes) == (100, 20, [128, 32])
    del first, second
    assert [len(pool.lend(nbytes)) for nbytes in (100, 128, 1, 129, 200)] == [100, 128, 1, 129, 200]
    assert sizes == [128, 32, 256]


def test_after_one_call_the_first_that_overlap_find_spares():
    pool, sizes = counting()
    pool.lend(100)
    pool.add_spares()
    pool.add_spares()
    held = [pool.lend(100) for _ in range(4)]
    assert len({id(each.obj) for each in held}) == len(sizes) == 4
