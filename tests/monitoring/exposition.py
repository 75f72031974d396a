"""Reads what a server exports."""

from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from tests.serving.harness import Server

PATHS = ("/metrics", "/metrics/experts")


class ServerWithKey(Server):
    """A client that sends the key unless it is given other headers."""

    KEY = "secret"

    def send(self, path, body=None, headers=None):
        with_key = {"Authorization": f"Bearer {self.KEY}"}
        return super().send(path, body, with_key if headers is None else headers)


class Scrape:
    def __init__(self, server, path="/metrics", headers=None):
        status, self.text = server.request(path, headers=headers)
        assert status == 200, self.text
        families = text_string_to_metric_families(self.text)
        self.samples = [sample for family in families for sample in family.samples]
        # The parser drops a counter's _total, so the names come from the text.
        declarations = (
            line.split() for line in self.text.splitlines() if line.startswith("# TYPE")
        )
        self.types = {name: kind for _, _, name, kind in declarations}

    def select(self, name, **labels):
        wanted = {label: str(value) for label, value in labels.items()}.items()
        found = [s for s in self.samples if s.name == name and wanted <= s.labels.items()]
        assert found, f"there is no {name} with {labels}"
        return found

    def value(self, name, **labels):
        (sample,) = self.select(name, **labels)
        return sample.value

    def by(self, label, name, **labels):
        """Sums the series for each value of a label. Numbers are given as integers."""
        sums = Counter()
        for sample in self.select(name, **labels):
            key = sample.labels[label]
            sums[int(key) if key.isdigit() else key] += sample.value
        return dict(sums)
