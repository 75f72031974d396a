"""Faults under load lose no request, change no token and leak nothing."""

import collections
import contextlib
import json
import os
import re
import statistics

import pytest

from tests import prediction_blocks
from tests.chaos.campaign import KINDS, VETERAN, Campaign
from tests.chaos.faults import Workers
from tests.chaos.traffic import scored_tokens, streaming, workload
from tests.serving.namespaces import namespaced_cluster

RANKS = 4
FLAGS = (
    *("--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 2})),
    *("--heartbeat-timeout-seconds", 1, "--spare-ranks", 2),
    # A prefill takes many steps, and the cache is soon as full as it will ever be.
    *("--max-num-batched-tokens", 32, "--kv-cache-tokens", 2048, "--kv-offloading-size", 0.002),
)

Footprint = collections.namedtuple("Footprint", ["memory", "descriptors", "threads"])
# In 100 rounds. gRPC's pools grow on demand, but what one kind of round leaked would be 12.
MOST_GROWTH = Footprint(memory=1 << 20, descriptors=6, threads=6)
Run = collections.namedtuple("Run", ["campaign", "server", "workers", "traffic"])

pytestmark = pytest.mark.parametrize(
    "seed", [int(os.environ.get("CONCLAVE_CHAOS_SEED", 1))], ids="seed={}".format
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return prediction_blocks.build("deepseek-v4", tmp_path_factory.mktemp("deepseek-v4"))


def scripts_for(conclave, model, requests_each):
    """The workload, with the answers of one rank that neither drafts nor fails."""
    reference = conclave.serve(model)
    scripts = [
        [(request, scored_tokens(reference.complete(**request))) for request in requests]
        for requests in workload(requests_each)
    ]
    reference.program.kill()
    return scripts


@contextlib.contextmanager
def cluster_under_load(conclave, model, seed, requests_each):
    with namespaced_cluster(conclave, RANKS) as cluster:
        scripts = scripts_for(conclave, model, requests_each)
        coordinator = cluster.coordinator(model, RANKS, *FLAGS)
        workers = Workers(cluster)
        # The cluster's own start-up has a fault too.
        coordinator.wait_for_log(rf"pid {workers.programs[-1].process.pid}\) joined")
        workers.kill(RANKS - 1)
        workers.mend()
        server = cluster.client_of(coordinator)
        with streaming(server, scripts) as traffic:
            campaign = Campaign(seed, server, workers, traffic)
            campaign.wait_until_whole()
            yield Run(campaign, server, workers, traffic)
        workers.check()
        server.wait_until_idle()
        accepted = server.metric("spec_decode_num_accepted_tokens_total")
        assert 0 < accepted < server.metric("spec_decode_num_draft_tokens_total")


def footprint(program):
    process = program.process
    memory = process.memory_info()
    return Footprint(memory.rss - memory.shared, process.num_fds(), process.num_threads())


def floor_of(footprints):
    """What a fault holds for a while comes and goes, but a leak raises the least that is held."""
    return Footprint(*map(min, zip(*footprints, strict=True)))


def resumptions(server):
    """How many tokens each request had put out when it moved to another rank."""
    return [int(count) for count in re.findall(r"resumes on .* after (\d+)", server.program.log())]


def report(run, floors):
    campaign, clients, moved = run.campaign, run.traffic.clients, resumptions(run.server)
    yield f"\n{campaign.fault_count} faults, load average {os.getloadavg()[2]:.1f}"
    yield f"{sum(c.answers for c in clients)} answers of {sum(c.tokens for c in clients)} tokens"
    yield f"{len(moved)} resumptions, {moved.count(0)} of them before the first token"
    yield f"{'longest gap in a stream':40}{'count':>6}{'median s':>10}{'max s':>8}"
    for kind in ["no fault", *KINDS, "the victims rejoin"]:
        gaps = campaign.pauses[kind]
        yield f"{kind:40}{len(gaps):6}{statistics.median(gaps):10.2f}{max(gaps):8.2f}"
    for kind, states in campaign.victims_states.items():
        yield f"{kind} found its victim {dict(states)}"
    for name, quarters in floors.items():
        for field, values in zip(Footprint._fields, zip(*quarters, strict=True), strict=True):
            yield f"{name}'s {field} in each quarter: {values}"


def test_a_round_of_each_kind_loses_nothing(conclave, model, seed):
    with cluster_under_load(conclave, model, seed, requests_each=3) as run:
        for kind in run.campaign.plan(len(KINDS)):
            run.campaign.play(kind)
    assert resumptions(run.server)


@pytest.mark.full
def test_200_rounds_lose_nothing_and_leak_nothing(conclave, model, seed, capsys):
    footprints = collections.defaultdict(list)
    with cluster_under_load(conclave, model, seed, requests_each=12) as run:
        for kind in run.campaign.plan(200):
            run.campaign.play(kind)
            footprints["coordinator"].append(footprint(run.server.program))
            footprints["worker"].append(footprint(run.workers.programs[VETERAN]))
    floors = {
        name: [floor_of(series[start : start + 50]) for start in range(0, 200, 50)]
        for name, series in footprints.items()
    }
    with capsys.disabled():
        print(*report(run, floors), sep="\n")

    moved = resumptions(run.server)
    assert 0 < moved.count(0) < len(moved), "requests must move both in prefill and in decode"
    # The first quarter warms caches and pools up.
    for name, (_, warm, _, last) in floors.items():
        for field, before, after, most in zip(
            Footprint._fields, warm, last, MOST_GROWTH, strict=True
        ):
            assert after - before <= most, f"the {name}'s {field} crept"
