"""The package's calls, in usual shapes, have the very keys that are pretuned.

On a pretuned card they run in the frozen mode. With no GPU their keys are only collected.
"""

import json
import re

import pytest
import torch

import kiln
from kiln.conv import SparseTensor, SubmanifoldConv3d, Voxels
from kiln.gdn2 import chunk_gated_delta_rule, chunk_gdn2, chunk_kda, step
from tests.python.support import GPU, ROOT, Case, configure, spying

pytestmark = pytest.mark.devices("sim", "cuda")

CARD = torch.cuda.get_device_name() if GPU and torch.cuda.is_available() else "NVIDIA H100 80GB HBM3"
KEYS = {
    winner["key"]
    for file in (ROOT / "tunedb/pretuned").glob("*.json")
    for device in json.loads(file.read_text())["devices"]
    for winner in device["winners"]
    if device["device"] == CARD
}


def blank(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def cube(channels, dtype):
    coords = torch.cartesian_prod(*[torch.arange(45, dtype=torch.int32)] * 3)
    return SparseTensor(blank(len(coords), channels, dtype=dtype), Voxels(torch.nn.functional.pad(coords, (1, 0))))


def back(result):
    result.backward(torch.zeros_like(result))


class Usual(Case):
    def setUp(self):
        if not KEYS:
            self.skipTest(f"nothing is pretuned for {CARD}")
        configure(mode="frozen", database="", validate=False, host="sim")
        self.addCleanup(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("high")
        self.missing = []

        def collect(error, tensors):
            key = re.search(r"for '(.*)' on ", str(error))[1]
            self.missing += [key] if GPU or key not in KEYS else []
            for name in {"neighbor", "repeats"} & set(tensors) if "coords" in tensors else ():
                tensors[name].fill_(-1)

        self.calls = self.enterContext(spying(collect))

    def assert_pretuned(self, calls):
        self.assertEqual((self.missing, len(self.calls), kiln.stats().timed), ([], calls, 0))

    def test_convolution(self):
        back(SubmanifoldConv3d(64, 64, dtype=torch.bfloat16)(cube(64, torch.bfloat16)).features)
        self.assert_pretuned(6)

    def test_a_unets_last_layers_under_autocast(self):
        x = cube(128, torch.float16)
        net = torch.nn.Sequential(SubmanifoldConv3d(128, 96, bias=False), SubmanifoldConv3d(96, 20, 1))
        with torch.autocast(x.features.device.type, torch.float16):
            back(net(x).features)
        self.assert_pretuned(9)

    def test_a_narrow_clifford_layer(self):
        back(kiln.clifford.Layer(16, signature=(3, 0, 0))(blank(8, 70000, 16, dtype=torch.float32)))
        self.assert_pretuned(2)

    def test_qwen_and_kimi(self):
        heads = 1, 2048, 32
        for rule, decays in (chunk_gated_delta_rule, heads), (chunk_kda, (*heads, 128)):
            gates = {"g": blank(*decays, dtype=torch.float32), "beta": blank(*heads)}
            back(rule(*(blank(*heads, 128) for _ in range(3)), **gates, use_qk_l2norm_in_kernel=True)[0])
        self.assert_pretuned(4)

    def test_clifford(self):
        for dtype in torch.float32, torch.bfloat16:
            x, y = blank(4, 4096, 512, dtype=dtype), blank(4, 4096, 512, dtype=dtype)
            layer = kiln.clifford.Layer(512, signature=(2, 0, 0), dtype=dtype)
            back(layer(x))
            back(kiln.clifford.product(x, y, layer.weight, signature=(2, 0, 0)))
            back(kiln.clifford.fc_product(x, y, blank(10, 512, 512, dtype=dtype), signature=(2, 0, 0)))
            back(kiln.clifford.linear(x, layer.linear_weight, layer.linear_bias, signature=(2, 0, 0)))
        self.assert_pretuned(16)

    def test_gdn2(self):
        back(chunk_gdn2(*(blank(1, 2048, 16, 128) for _ in range(6)), use_qk_l2norm_in_kernel=True)[0])
        with torch.no_grad():
            state, slots = blank(256, 16, 128, 128, dtype=torch.float32), torch.arange(32, dtype=torch.int32)
            step(*(blank(32, 1, 16, 128) for _ in range(6)), state, slots=slots)
        self.assert_pretuned(3)

    def test_synapses(self):
        back(kiln.event.FixedProbability(100000, 100000, 0.01, prepared=True)(blank(100000, dtype=torch.float32)))
        self.assert_pretuned(5)

    def test_the_fuser(self):
        with torch.no_grad():
            kiln.fuse.gemm(blank(16, 4096), blank(8192, 4096))
            kiln.fuse.gemm(blank(8192, 1024), blank(4096, 1024), epilogue="gelu")
            kiln.fuse.apply("softmax", x=blank(8192, 4096))
        self.assert_pretuned(3)
