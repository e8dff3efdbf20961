from tests.soak.usage import Usage, growth


def test_a_kib_a_cycle_or_a_descriptor_a_round_is_a_leak():
    samples = [Usage(80 + 500 * number / 1024, 30, 20 + number) for number in range(16)]

    assert [words.split()[0] for words in growth(samples)] == ["memory_mib", "descriptors"]


def test_a_pool_that_grew_once_is_no_leak():
    samples = [Usage(80, 30, 20)] * 10 + [Usage(81, 32, 22)] * 6

    assert growth(samples) == []
