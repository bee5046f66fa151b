"""`disagg validate` and `disagg render`."""

import json

import pytest
import yaml
from typer.testing import CliRunner

from disagg_cli.main import app
from disagg_core.settings import WorkerSettings
from disagg_operator import crd
from tests.support.processes import ROOT
from tests.support.up import manifest

SMOL = (ROOT / "examples/smol.yaml").read_text()


def run(command, source, *options):
    given = json.dumps(source) if isinstance(source, dict) else source
    return CliRunner().invoke(app, [command, "-f", "-", *options], input=given)


def rendered(**spec):
    children = yaml.safe_load_all(run("render", manifest("m", **spec)).stdout)
    return {(child["kind"], child["metadata"]["name"]): child for child in children}


def gen_pod(**spec):
    return rendered(**spec)["Deployment", "tiny-gen"]["spec"]["template"]["spec"]


def test_the_generated_files_are_fresh():
    stale = [path for path, text in crd.files().items() if (ROOT / path).read_text() != text]
    assert not stale, "run `make generate`"


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_the_examples_are_valid(path):
    assert CliRunner().invoke(app, ["validate", "-f", str(path)]).exit_code == 0


@pytest.mark.parametrize(
    "saved",
    [
        SMOL.replace("\n", "\r\n").encode("utf-8-sig"),
        SMOL.encode("utf-16"),
        f"---\napiVersion: v1\nkind: ConfigMap\n---\n{SMOL}---\n",
        json.dumps({"kind": "List", "items": [yaml.safe_load(SMOL)]}),
        SMOL + "  gen:\n  fillGate: null\n",
    ],
    ids=["Notepad", "PowerShell", "other kinds", "a list", "empty sections"],
)
def test_a_manifest_as_people_save_it_renders_the_same(saved):
    assert run("render", saved).stdout == run("render", SMOL).stdout != ""


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (
            manifest("m", gen={"kvCache": {"maxToken": 1}}),
            "spec.gen.kvCache.maxToken: unknown field. Did you mean maxTokens?",
        ),
        (manifest("m", gen={"replicas": "2"}), "spec.gen.replicas: should be a valid integer"),
        (manifest("m", model={"revision": 7}), "Put it in quotes"),
        (manifest("m", "llama-3.1-8b"), "metadata.name: the name becomes a Service's"),
        (manifest("m", fillGate={"target": 4}, ctx={"replicas": 0}), "needs a CTX worker"),
        *(
            (
                SMOL + f"  fillGate: {{target: 4, stallTimeoutSeconds: {bad}}}",
                "spec.fillGate.stallTimeoutSeconds",
            )
            for bad in ("-1", ".nan", ".inf")
        ),
        (SMOL + "  model: {name: other}", "model is given twice"),
        (SMOL.replace("  model", "\tmodel"), "line 5"),
        (
            SMOL.replace("{name: HuggingFaceTB/SmolLM2-135M-Instruct}", "gpt2"),
            "spec.model: expected a mapping",
        ),
        ("kind: Pod", "no DisaggDeployment found, only: Pod"),
        ("#" * 2**22, "larger than 3 MiB"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_a_bad_manifest_exits_2_with_the_path_and_the_cause(source, words):
    result = run("validate", source)
    assert (result.exit_code, words in result.stderr) == (2, True), result.stderr


def test_replicas_are_left_to_an_autoscaler_unless_given_and_a_skipped_role_has_no_deployment():
    children = rendered(ctx={"replicas": 0}, gen={"replicas": 3})
    assert ("Deployment", "tiny-ctx") not in children
    assert children["Deployment", "tiny-gen"]["spec"]["replicas"] == 3
    assert "replicas" not in children["Deployment", "tiny-router"]["spec"]


def test_a_worker_gets_its_gpu_volume_and_token():
    model = {"claimName": "weights", "tokenSecretRef": {"name": "hub", "key": "token"}}
    pod = gen_pod(device="cuda", model=model, gen={"resources": {"limits": {"memory": "9Gi"}}})
    [container] = pod["containers"]
    assert container["resources"] == {"limits": {"nvidia.com/gpu": 1, "memory": "9Gi"}}
    assert {"name": "models", "persistentVolumeClaim": {"claimName": "weights"}} in pod["volumes"]
    assert {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": model["tokenSecretRef"]}} in container["env"]


def test_a_pod_template_is_merged_as_kubectl_would():
    worker = {"name": "worker", "env": [{"name": "A", "value": "1"}], "livenessProbe": None}
    volumes = [{"name": "models", "hostPath": {"path": "/m"}}]
    pod = gen_pod(
        gen={"podTemplate": {"spec": {"containers": [worker, {"name": "side"}], "volumes": volumes}}}
    )
    ours, side = pod["containers"]
    assert (ours["command"][-1], ours["env"][-1]["name"], side) == ("disagg_worker", "A", {"name": "side"})
    assert len(ours["env"]) > 1 and "livenessProbe" not in ours and pod["volumes"][1] == volumes[0]


def test_a_users_text_is_not_expanded_by_kubernetes():
    value = gen_pod(model={"revision": "$(HF_TOKEN)"})["containers"][0]["env"][0]["value"]
    assert "$(" not in value and WorkerSettings.model_validate_json(value).model.revision == "$(HF_TOKEN)"


def test_a_change_to_the_router_replaces_no_worker():
    assert gen_pod(router={"maxRetries": 9}) == gen_pod()
