"""Choosing the kernels, and what holds of all of them together."""

import pickle
import re
import subprocess
import sys
from copy import deepcopy

import numpy as np
import pytest
import torch
from build_kernels import FLAGS, SOURCES

import bertsmith
from bertsmith import InputError
from bertsmith.kernels.cpu_attention import CpuAttention
from bertsmith.kernels.fused_ops import LayerNorm, Linear, multiply_in_integers, word_loss
from bertsmith.kernels.packed_linear import packed_linear
from bertsmith.nn.batch import pack
from bertsmith.nn.bert import Bert
from bertsmith.nn.config import BertConfig
from bertsmith.runtime import native
from bertsmith.runtime.hardware import CPU, Hardware
from bertsmith.runtime.instruction_sets import flags_of, sets_for, this_platform
from support.commands import python, spawn
from support.kernels import ARM, WARNINGS, assert_near, leaves, random, with_gradients
from support.outside import needs_fork, needs_linux, program

pytestmark = pytest.mark.usefixtures("builds")
SETS = sets_for(this_platform())


@pytest.fixture
def variable(monkeypatch):
    """Sets BERTSMITH_KERNELS, as if for a new process."""

    def forget():
        native._requested_set.cache_clear()
        native._choose.cache_clear()

    yield lambda value: (monkeypatch.setenv(native.VARIABLE, value), forget())
    forget()


def small_loss(dropout, weight_type=torch.float32, integers=None):
    config = BertConfig(
        vocab_size=300,
        hidden_size=96,
        num_hidden_layers=2,
        num_attention_heads=3,
        intermediate_size=200,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
        initializer_range=0.1,
    )
    random = np.random.default_rng(0)
    batch = pack([random.integers(5, 300, length) for length in (90, 7, 200, 130)], [3] * 4)
    with CPU.seeded(0):
        bert = Bert(config).to(weight_type)
        multiply_in_integers(bert.blocks, integers)
        vectors = bert.encode(batch)
    bias = torch.zeros(300, dtype=weight_type)
    loss = word_loss(vectors, bert.embeddings.tokens, bias, torch.tensor(batch.ids), 300, integers)
    return loss / len(vectors), bert


def test_each_build_passes_its_self_test(kernels):
    assert kernels.passes_self_test()


AVX2 = "avx2 fma3"
SKYLAKE = f"{AVX2} avx512_f avx512_bw avx512_dq avx512_vl"


@pytest.mark.parametrize(
    ("tag", "features", "expected"),
    [
        ("linux_x86_64", "avx", "portable"),
        ("linux_x86_64", f"{AVX2} avx512_f", "avx2 portable"),
        ("win_amd64", f"{AVX2} avx_vnni", "avx_vnni avx2 portable"),
        ("win_amd64", f"{SKYLAKE} avx512_vnni", "avx512_vnni avx512 avx2 portable"),
        ("linux_aarch64", "neon", "portable"),
        ("macosx_11_0_arm64", "neon dot", "neon_dot portable"),
    ],
)
def test_a_set_needs_every_one_of_its_features(monkeypatch, tag, features, expected):
    monkeypatch.setattr(native, "this_platform", lambda: tag)
    monkeypatch.setattr(native, "library_path", lambda *_: SOURCES / "kernels.h")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features.split(), True))
    assert native.runnable_sets() == expected.split()


@pytest.mark.slow
@needs_linux
@pytest.mark.skipif("avx2" not in SETS, reason="needs an x86 Python")
def test_a_hygon_processor_gets_avx2():
    emulated = [program("qemu-x86_64"), "-cpu", "Dhyana", sys.executable, "-c"]
    code = "from bertsmith.runtime import native; print(native.active().name)"
    assert spawn(code, program=emulated, BERTSMITH_KERNELS="").out == "avx2\n"


@needs_linux
@pytest.mark.parametrize("name", SETS)
def test_the_compiler_has_no_warning(name):
    flags = [*FLAGS, *WARNINGS, *flags_of(SETS[name]), "-fsyntax-only"]
    subprocess.run([program("cc"), *flags, *SOURCES.glob("*.c")], check=True)


def test_python_passes_what_the_header_declares():
    letters = {"const Matrix": "m", "Index": "i", "int64_t": "i", "double": "f"}
    declared = re.findall(r"EXPORT Status (\w+)\(Index threads,([^)]*)\)", (SOURCES / "kernels.h").read_text())
    signatures = {
        name: "".join(letters[argument.strip().rpartition(" ")[0]] for argument in arguments.split(","))
        for name, arguments in declared
    }
    assert signatures == native.SIGNATURES


@pytest.mark.parametrize("integers", [None, torch.int8, torch.int16])
def test_no_result_depends_on_the_number_of_threads(integers):
    threads = torch.get_num_threads()
    results = []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            with torch.autocast("cpu", torch.bfloat16):
                loss, bert = small_loss(dropout=0.1, integers=integers)
            weights = [weight for weight in bert.blocks.parameters() if weight.ndim == 2]
            results.append(torch.autograd.grad(loss, weights))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_the_word_loss_has_the_same_gradient_on_many_threads():
    x, weight = leaves(random(20, 32), random(12_000, 32))
    threads = torch.get_num_threads()
    results = []
    try:
        for count in (1, 9, 40):
            torch.set_num_threads(count)
            loss = word_loss(x, weight, torch.zeros(12_000), torch.arange(20), 12_000)
            results.append(torch.autograd.grad(loss, [x, weight]))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(results[1:], results[:1] * 2, atol=0, rtol=0)


@pytest.mark.skipif("avx_vnni" not in native.runnable_sets(), reason="needs AVX-VNNI")
def test_arm_trains_in_the_same_int8_as_x86(builds):
    """So what was measured of learning with VNNI holds for ARM."""
    (x,) = leaves(random(70, 130))
    layer = Linear(130, 50)
    multiply_in_integers(layer, torch.int8)
    results = []
    for name in ("avx_vnni", ARM + "neon_dot"):
        with native.using(builds(name)):
            results.append(with_gradients(layer(x), [x, layer.weight]))
    assert_near(*results, torch.float32)


@pytest.mark.parametrize(("integers", "lowest"), [(torch.int8, 0.995), (torch.int16, 0.99999)])
def test_a_network_has_nearly_the_same_gradient_in_integers(kernels, integers, lowest):
    gradients = []
    for each in (integers, None):
        loss, bert = small_loss(dropout=0.1, integers=each)
        parts = torch.autograd.grad(loss, [bert.embeddings.tokens, *bert.blocks.parameters()])
        gradients.append(torch.cat([part.flatten() for part in parts]).double())
    assert lowest < torch.cosine_similarity(*gradients, dim=0) < 1 - 1e-9


def test_a_copy_of_a_packed_layer_reads_its_own_memory():
    plain = torch.nn.Linear(40, 24).requires_grad_(False)
    x = torch.randn(3, 40)
    layer = packed_linear(native.load("portable"), [plain], torch.float32)
    copy = deepcopy(layer)
    layer._weight.tensor.zero_()
    torch.testing.assert_close(copy(x), plain(x))


def test_unpickled_kernels_run_in_a_new_process():
    code = "import pickle, sys; sys.exit(not pickle.load(sys.stdin.buffer).passes_self_test())"
    subprocess.run([sys.executable, "-c", code], input=pickle.dumps(native.active()), check=True)


def test_kernels_from_another_processor_are_refused():
    foreign = "avx2" if "neon_dot" in SETS else "neon_dot"
    with pytest.raises(InputError, match=foreign):
        native.load(foreign)


def test_the_kernels_run_on_the_threads_of_pytorch():
    assert any(native._torch_thread_starters())


FORK = """
import multiprocessing, torch
from bertsmith import Bert, BertConfig
torch.set_num_threads(2)
bert = Bert(BertConfig(vocab_size=50, hidden_size=128, num_hidden_layers=1, num_attention_heads=2))
def work(_):
    return len(bert(torch.ones(4, 100, dtype=torch.long)).last_hidden_state)
print(work(0))
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(*pool.map_async(work, [0]).get(60))
"""


@needs_fork
def test_the_network_alone_works_after_a_fork():
    assert python(FORK, OMP_NUM_THREADS="2").lines == [4, 4]


def test_a_gradient_penalty_is_refused_with_a_remedy_that_works(variable):
    def penalty_gradient():
        loss, bert = small_loss(dropout=0)
        (slope,) = torch.autograd.grad(loss, bert.embeddings.positions, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), bert.blocks[0].expand.weight)[0]

    variable("portable")
    with pytest.raises(RuntimeError, match="BERTSMITH_KERNELS=torch"):
        penalty_gradient()
    variable("torch")
    assert 0 < penalty_gradient().norm() < torch.inf


@pytest.mark.parametrize("operation", ["linear", "norm", "attention"])
def test_no_kernel_gives_a_second_derivative_silently(variable, operation):
    variable("portable")
    x, lengths = torch.ones(9, 8, dtype=torch.bfloat16, requires_grad=True), np.array([9])
    y = {
        "linear": lambda: Linear(8, 8, dtype=torch.bfloat16)(x),
        "norm": lambda: LayerNorm(8)(x),
        "attention": lambda: CpuAttention.of(native.active(), lengths, lengths, 1)(x, x, x, None, None, 0),
    }[operation]()
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


@pytest.mark.parametrize("weight_type", [torch.bfloat16, torch.float16, torch.float64])
def test_a_network_in_another_type_still_learns(weight_type):
    gradients = []
    for dtype in (weight_type, torch.float32):
        loss, bert = small_loss(0, dtype)
        gradients.append(torch.autograd.grad(loss, bert.blocks[0].expand.weight)[0].flatten().float())
    assert torch.cosine_similarity(*gradients, dim=0) > 0.995


def test_the_variable_forces_a_set_and_info_names_it(variable, trained):
    vectors = []
    for name in (*native.runnable_sets(), "torch"):
        variable(name.upper())
        model = bertsmith.load(trained, precision="fp32")
        assert model.info()["kernels"] == name
        assert str(Hardware.choose("cpu", "fp32")) == f"cpu in fp32 ({name} kernels)"
        vectors.append(model.embed("The owl hunts mice in the barn."))
    np.testing.assert_allclose(vectors[:-1], vectors[-1:] * (len(vectors) - 1), atol=1e-5)


def test_an_unknown_set_is_refused_with_the_choices(variable, trained):
    variable("sse9")
    with pytest.raises(InputError, match=r"BERTSMITH_KERNELS.*sse9.*portable, torch"):
        bertsmith.load(trained)


def test_a_set_that_fails_its_self_test_is_skipped(variable, monkeypatch, caplog):
    best, *others = native.runnable_sets()
    monkeypatch.setattr(native.load(best), "passes_self_test", lambda: False)
    variable("")
    assert getattr(native.active(), "name", "portable") == others[0]
    assert best in caplog.text and "self-test" in caplog.text


@pytest.mark.parametrize("content", [None, b"a library for another system" * 10])
def test_without_a_build_there_is_one_warning(variable, monkeypatch, tmp_path, trained, caplog, content):
    if content:
        (tmp_path / "library").write_bytes(content)
    monkeypatch.setattr(native, "library_path", lambda *_: tmp_path / "library")
    monkeypatch.setattr(native, "load", native.load.__wrapped__)
    variable("")
    assert [bertsmith.load(trained).info()["kernels"] for _ in range(2)] == ["torch"] * 2
    assert caplog.text.count("C compiler") == 1
