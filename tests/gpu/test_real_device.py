"""What no fake can show: that the kernels are right, and that a wrong result is noticed."""

import pytest

from atf.gpu import driver
from atf.gpu.errors import DeviceFailed
from atf.gpu.load import Load


@pytest.fixture
def context(request):
    if not request.config.getoption("--atf-real-gpus"):
        pytest.skip("uses this machine's GPU: pass --atf-real-gpus")
    with driver.Context(driver.visible_devices()[0]) as context:
        yield context


@pytest.mark.parametrize("size", [1, 384, 1000, 4096, 33000])
def test_every_element_of_a_product_is_right(context, size):
    if 12 * size**2 > 0.9 * context.memory()[0]:
        pytest.skip("the GPU is too small")
    load = Load(context, size)
    load.multiply_once()
    assert load.verified == 1


@pytest.mark.parametrize(("matrix", "rows"), [("_a", 1), ("_b", 1024)])
def test_one_flipped_bit_is_noticed(context, matrix, rows):
    load = Load(context, 1024)
    load.multiply_once()
    sign = getattr(load, matrix).value + 4 * (1024 * 1023 + 517) + 3
    context._call("cuMemcpyHtoD", sign, bytes([context.download(sign, 1)[0] ^ 0x80]), 1)
    context._call("cuCtxSynchronize")
    with pytest.raises(DeviceFailed, match=f"wrong result in {rows} of 1024 rows"):
        load.multiply_once()


def test_a_product_that_was_never_computed_is_noticed(context):
    load = Load(context, 1024)
    load.multiply_once()
    (load._multiply,) = context.compile(
        ".version 6.0\n.target sm_50\n.address_size 64\n"
        ".visible .entry idle(.param .u64 a, .param .u64 b, .param .u64 c, .param .u32 n) {ret;}",
        "idle",
    )
    with pytest.raises(DeviceFailed, match="wrong result in 1024 of 1024 rows"):
        load.multiply_once()
