import pytest

from tests.genai import check_trained


@pytest.mark.parametrize(("fixture", "captures"), [("tiny_checkpoint", "1"), ("smollm_checkpoint", "0")])
def test_genai_chats_on_webgpu_with_the_logits_of_the_bundle(fixture, captures, request):
    assert check_trained(fixture, request, webgpu={"enableGraphCapture": captures}).device == "WebGPU"
