"""Definitions of the custom kinds that the chart makes, with only the fields that it uses."""

import json

from tests.serving.harness import wait_until

DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
TEXT_MAP = {"type": "object", "additionalProperties": TEXT}


def fields(**properties):
    return {"type": "object", "properties": properties}


def list_of(**properties):
    return {"type": "array", "items": fields(**properties)}


SPECS = {
    ("leaderworkerset.x-k8s.io", "LeaderWorkerSet"): fields(
        replicas=INTEGER,
        startupPolicy=TEXT,
        leaderWorkerTemplate=fields(
            size=INTEGER,
            restartPolicy=TEXT,
            workerTemplate={"type": "object", "x-kubernetes-preserve-unknown-fields": True},
        ),
    ),
    ("monitoring.coreos.com", "ServiceMonitor"): fields(
        selector=fields(matchLabels=TEXT_MAP),
        endpoints=list_of(
            port=TEXT,
            path=TEXT,
            interval=TEXT,
            authorization=fields(credentials=fields(name=TEXT, key=TEXT)),
            relabelings=list_of(action=TEXT, targetLabel=TEXT, replacement=TEXT),
        ),
    ),
    ("monitoring.coreos.com", "PrometheusRule"): fields(
        groups=list_of(
            name=TEXT,
            interval=TEXT,
            rules=list_of(
                alert=TEXT,
                record=TEXT,
                expr=TEXT,
                labels=TEXT_MAP,
                annotations=TEXT_MAP,
                **{"for": TEXT},
            ),
        )
    ),
}


def define_custom_resources(plane):
    for (group, kind), spec in SPECS.items():
        plural = f"{kind.lower()}s"
        version = {"name": "v1", "served": True, "storage": True}
        definition = {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{**version, "schema": {"openAPIV3Schema": fields(spec=spec)}}],
        }
        metadata = {"name": f"{plural}.{group}"}
        plane.request("POST", DEFINITIONS, {"metadata": metadata, "spec": definition})

    def count_established():
        return sum(
            condition["type"] == "Established" and condition["status"] == "True"
            for definition in json.loads(plane.request("GET", DEFINITIONS))["items"]
            for condition in definition["status"]["conditions"] or []
        )

    wait_until(lambda: count_established() == len(SPECS))
