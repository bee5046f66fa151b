import json

import yaml

from tests.support.cluster import Applied, kubectl
from tests.support.models import Reference, smol_folder
from tests.support.processes import wait_until

MANIFEST = """\
apiVersion: disagg.dev/v1alpha1
kind: DisaggDeployment
metadata: {name: smol}
spec:
  model: {name: /models/smol, claimName: models, dtype: float32}
"""
POST = (
    "import sys, urllib.request as r; print(r.urlopen(sys.argv[1], sys.stdin.buffer.read()).read().decode())"
)


def test_a_five_line_manifest_answers_exactly_through_its_service_and_leaves_nothing():
    reference = Reference(smol_folder())
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with Applied(yaml.safe_load(MANIFEST), ready=False) as smol:
        kubectl("wait", "disagg/smol", "--for=condition=Ready", "--timeout=240s")
        assert smol.row().items() >= {"PHASE": "Ready", "CTX": "1/1", "GEN": "1/1", "RESTARTS": "0"}.items()
        url, body = smol.current()["url"], {"messages": question, "temperature": 0, "return_token_ids": True}
        client = ("exec", "-i", "deployment/smol-router", "--", "python", "-c", POST)
        [choice] = json.loads(kubectl(*client, f"{url}/v1/chat/completions", stdin=body))["choices"]
        assert choice["message"]["content"] == "The capital of France is Paris."
        prompt = reference.tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
        reference.assert_exact(prompt, choice["token_ids"])
        smol.connect()
        smol.wait(lambda: smol.workers("gen")[0]["kvBytesRead"] > 0)
        smol.delete()
        wait_until(lambda: not smol.children(), 120, smol.children)
