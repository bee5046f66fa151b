from disagg_operator.api import ApiError
from disagg_operator.reconciling.children import refused


def test_a_crd_that_the_api_server_has_yet_to_notice_is_waited_for():
    said = (
        'secrets "a-workers" is forbidden: cannot set blockOwnerDeletion in this case because '
        "cannot find RESTMapping for APIVersion disagg.dev/v1alpha1 Kind DisaggDeployment"
    )
    fault = refused("Secret", "a-workers", ApiError(403, said))
    assert not fault.reason.incurable and "passes within a minute" in fault.message
