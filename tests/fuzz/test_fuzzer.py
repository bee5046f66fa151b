from tests.fuzz.fuzzer import fault_at


def test_garbled_requests_schemas_and_manifests_get_a_result_or_a_refusal(repeats):
    faults = {seed: fault for seed in range(repeats(1500, 15_000)) if (fault := fault_at(seed))}
    assert faults == {}
