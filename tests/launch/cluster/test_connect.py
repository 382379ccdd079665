from contextlib import ExitStack, contextmanager

from lockstep.launch.cluster import connect


def test_a_cluster_ends_with_the_last_of_its_users(monkeypatch):
    clusters = []

    @contextmanager
    def private():
        clusters.append("up")
        yield
        clusters.pop()

    monkeypatch.setattr(connect, "ALWAYS", {})
    monkeypatch.setattr(connect, "_address", lambda: None)
    monkeypatch.setattr(connect, "_private", private)
    monkeypatch.setattr(connect, "_is_connected", lambda: bool(clusters))
    first = ExitStack()
    first.enter_context(connect.ray_cluster())
    with connect.ray_cluster():
        first.close()
        assert clusters == ["up"]
    assert clusters == []
