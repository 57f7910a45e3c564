"""Histories made through the real gate, with the trainer's part played by a few bytes."""

import base64
import re
from xml.etree import ElementTree

import pytest

from dp_gate.gate.grant import Origin

# With q = 1 a retrain is one Gaussian mechanism, so every figure has a closed form: n releases
# cost 6n/(2σ²) = 0.75n at order 6, and five of them fit ε = 8.
GAUSSIAN = {"sample_rate": 1.0, "steps": 1, "noise_multiplier": 2.0, "window_days": 3}


class History:
    def __init__(self, project):
        self.project = project

    def begin(self, *, dataset=None, model=None, **tables):
        self.project.edit(dataset={"retention_days": 3}, model=GAUSSIAN)
        self.project.init(dataset=dataset, model=model, **tables)
        return self

    def add_model(self, name, **settings):
        base = {"dataset": "interactions", "max_grad_norm": 1.0} | GAUSSIAN
        self.project.edit(models={name: base | settings})

    def add_dataset(self, name):
        like = self.project.settings["datasets"]["interactions"]
        own = {"retention_days": 3, "sources": {"events": {"kind": "files", "path": name}}}
        self.project.edit(datasets={name: like | own})

    @property
    def gate(self):
        return self.project.gate

    def window(self, day, **columns):
        return self.project.rows(*range(max(0, day - 2), day + 1), **columns)

    def retrain(self, day, model="ranker", *, parent=None, private=True, rows=None, segment=None):
        rows = self.window(day) if rows is None else rows
        when = self.project.day(day)
        with self.gate.reserve(model, day=when, rows=rows, segment=segment) as grant:
            grant.start("training", origin=Origin(parent=parent), private=private)
            grant.trained(lambda _: b"weights %d" % grant.release)
            grant.publish(None)
        return grant.release

    def expire(self, day, rows=None):
        self.project.store(self.window(day) if rows is None else rows)
        return self.gate.expire("interactions", day=self.project.day(day))

    def daily(self, days):
        released = []
        for day in days:
            self.expire(day)
            released.append(self.retrain(day))
        return released


@pytest.fixture
def history(project):
    return History(project)


@pytest.fixture
def svg_of():
    """The image in a chart's Markdown, parsed."""

    def parse(markdown):
        encoded = re.search(r"\(data:image/svg\+xml;base64,([^)]+)\)", markdown)[1]
        return ElementTree.fromstring(base64.b64decode(encoded))

    return parse
