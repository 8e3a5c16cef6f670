from corelet.kube.shares import linear_weight, most_shares, read_back_shares, shares


def test_shares_are_the_kubelets():
    millis = [0, 100, 250, 500, 1000, 2000, 4000, 64000, 999_000]
    assert [shares(m) for m in millis] == [2, 102, 256, 512, 1024, 2048, 4096, 65536, 262144]


def test_one_share_more_than_the_most_has_the_next_weight():
    for weight in range(1, 10_000):
        most = most_shares(weight)
        assert (linear_weight(most), linear_weight(most + 1)) == (weight, weight + 1)


def test_shares_lose_a_little_on_their_way_through_a_weight():
    assert [read_back_shares(m) for m in (0, 4000, 999_000)] == [2, 4091, 262144]
