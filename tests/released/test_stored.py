"""What users have stored with a release opens whole. These values came from 0.1.0, and never change."""

import json
from pathlib import Path

import yaml

from disagg_core.manifest import parse
from disagg_core.supervision.status import Status
from disagg_worker.connectors.disk import Disk
from tests.support.client import greedy
from tests.support.manifests import AGGREGATED, manifest
from tests.support.models import SMOL
from tests.support.processes import ROOT
from tests.support.up import Up


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_a_resource_and_its_status_lose_nothing():
    stored = json.loads((Path(__file__).parent / "resource-0.1.0.json").read_text())
    assert holds(parse(stored).spec.model_dump(), stored["spec"])
    assert holds(Status.model_validate(stored["status"]).model_dump(mode="json"), stored["status"])


def test_todays_crd_adds_no_field_that_the_first_releases_operator_would_refuse():
    """That operator runs on for a moment after an upgrade has replaced the CRD."""

    def defaulted(schema, stored):
        for name, field in schema.get("properties", {}).items():
            if name in stored or "default" in field:
                yield name, name in stored
            if stored.get(name):
                for path, is_known in defaulted(field, stored[name]):
                    yield f"{name}.{path}", is_known

    stored = json.loads((Path(__file__).parent / "resource-0.1.0.json").read_text())
    [version] = yaml.safe_load((ROOT / "crds/disaggdeployments.yaml").read_text())["spec"]["versions"]
    fields = dict(defaulted(version["schema"]["openAPIV3Schema"]["properties"]["spec"], stored["spec"]))
    assert "gen.kvCache.prefixCaching" in fields
    assert [path for path, is_known in fields.items() if not is_known] == []


def test_smollm2s_disk_entries_keep_their_names(tmp_path):
    fingerprint = "1d79b92dc2ee60a9e8e1a41eb7e55f8c"
    prefixes = (
        "34819f75ed7b029ce33517f976a03f67d74fac07003ef23ab361aaf7ef214b68",
        "b359ff706833ab50906de18766614b2b38838a7448199a16427ccddc9548eac2",
    )
    gen = {"kvCache": {"connector": {"name": "disk", "options": {"path": str(tmp_path)}}}}
    with Up(manifest(SMOL, gen=gen, **AGGREGATED)) as up:
        up.ask(greedy(list(range(100, 133)), 2))
        up.wait_idle()
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {f"{fingerprint}-{prefix}-0-3.kv" for prefix in prefixes}


def test_an_entry_of_format_1_opens(tmp_path):
    (tmp_path / "key.kv").write_bytes(
        bytes.fromhex("6469736167674b56010000000500000000000000f03c3958626c6f636b")
    )
    assert Disk({"path": tmp_path}).get("key") == b"block"
