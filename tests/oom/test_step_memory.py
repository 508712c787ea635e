"""Report.memory, against hooks that watch a twin of the job."""

import copy
import gc
import json
import pickle
import sys
import weakref
from collections import Counter
from unittest import mock

import pytest
import torch
from support import Job, Validated, batches, needs_saved_tensors, run_ranks, trainer_for, watch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

from gradleak import LeakMonitor, Report, Watcher
from gradleak.oom.step import meter, recording

pytestmark = needs_saved_tensors
ROWS, WIDTH = 256, 64
HIDDEN = ROWS * WIDTH * 4


def storage_bytes(tensors):
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def saved_by_module(model, forward):
    """Each storage goes to the innermost module that was running when it was first saved."""
    running, kept, sizes = [""], {}, Counter()
    weights = {tensor.untyped_storage().data_ptr() for tensor in (*model.parameters(), *model.buffers())}

    def pack(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights and storage.data_ptr() not in kept:
            kept[storage.data_ptr()] = storage
            sizes[running[-1]] += storage.nbytes()

    handles = []
    for path, module in model.named_modules():
        handles.append(module.register_forward_pre_hook(lambda *_, path=path: running.append(path)))
        handles.append(module.register_forward_hook(lambda *_: running.__delitem__(-1)))
    with torch.autograd.graph.saved_tensors_hooks(pack, id):
        forward()
    for handle in handles:
        handle.remove()
    return dict(sizes)


def train(model, loss_of=None, steps=3, gives_loss=True, accumulate=1):
    optimizer = torch.optim.Adam(model.parameters())
    with Watcher() as watcher:
        for step in range(1, steps + 1):
            loss = (loss_of or (lambda x: model(x).sum()))(torch.randn(ROWS, WIDTH))
            loss.backward()
            if step % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
            watcher.step(loss if gives_loss else None)
    return watcher.report.memory


def block():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.Tanh())


class Views(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.out = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        first, second = self.both(x).chunk(2, dim=-1)
        return self.out(first * second)


def tied():
    model = block()
    model[2].weight = model[0].weight
    return model


class Autocast(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu"):
            return super().forward(x)


class Attention(nn.TransformerEncoderLayer):
    def forward(self, x):
        return super().forward(x.view(8, -1, WIDTH))


MODELS = {
    "plain": block,
    "views": Views,
    "tied weights": tied,
    "autocast": lambda: Autocast(block(), block()),
    "attention": lambda: Attention(WIDTH, 4, 128, batch_first=True),
    "batch norm": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(inplace=True)),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_part_is_exact(name):
    model = MODELS[name]()
    truth = saved_by_module(model, lambda: model(torch.randn(ROWS, WIDTH)))
    memory, weights = train(model, gives_loss=name != "plain"), storage_bytes(model.parameters())
    assert memory.by_module == truth
    assert list(memory.by_module.values()) == sorted(truth.values(), reverse=True)
    assert memory.device == "cpu"
    assert memory.parts == {
        "parameters": weights,
        "gradients": weights,
        "optimizer": 2 * weights + 4 * len(list(model.parameters())),
        "activations": sum(truth.values()),
        "other_tensors": pytest.approx(storage_bytes(model.buffers()), abs=16),
    }


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_counts_its_input_and_is_not_recomputed(reentrant):
    model, runs = nn.Sequential(nn.Linear(WIDTH, WIDTH), block(), block()), []
    model[1].register_forward_pre_hook(lambda *_: runs.append(1))

    def loss_of(x):
        x = model[0](x)
        for layer in model[1:]:
            x = checkpoint(layer, x, use_reentrant=reentrant)
        return x.sum()

    memory = train(model, loss_of, steps=1)
    assert memory.parts["activations"] == pytest.approx(3 * HIDDEN, rel=0.06)
    assert (memory.parts["gradients"], len(runs)) == (memory.parts["parameters"], 2)


def test_what_a_function_keeps_on_ctx_counts_for_its_module():
    class Keeps(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.parts = {"masks": [x.repeat(3, 1)]}
            return x + 1

        @staticmethod
        def backward(ctx, grad):
            return grad

    class Custom(nn.Module):
        def forward(self, x):
            return Keeps.apply(x)

    assert train(nn.Sequential(nn.Linear(WIDTH, WIDTH), Custom())).by_module == {"1": 3 * HIDDEN, "0": HIDDEN}


def test_state_that_comes_late_is_added():
    model = block()
    assert train(model, steps=30, accumulate=20).parts["optimizer"] >= 2 * storage_bytes(model.parameters())


def test_a_graph_that_spans_steps_is_measured_at_its_backward():
    cell = nn.RNNCell(WIDTH, WIDTH)
    with Watcher() as watcher:
        state = None
        for step in range(1, 9):
            state = cell(torch.randn(ROWS, WIDTH), state)
            if step % 4 == 0:
                state.sum().backward()
                state = state.detach()
            watcher.step()
    assert watcher.report.memory.by_module == {"": 9 * HIDDEN}


def test_a_loop_that_is_first_noticed_at_its_backward_is_traced_again():
    model = block()
    loss = model(torch.randn(ROWS, WIDTH)).sum()
    with Watcher() as watcher:
        for _ in range(2):
            loss.backward()
            watcher.step()
            loss = model(torch.randn(ROWS, WIDTH)).sum()
    assert watcher.report.memory.by_module == dict.fromkeys("0123", HIDDEN)


def test_two_models_go_by_their_variables_and_graphs_that_are_alive_together_add_up():
    generator, critic, average = block(), nn.Sequential(nn.Linear(WIDTH, 1)), block()
    with Watcher() as watcher:
        losses = generator(torch.randn(ROWS, WIDTH)).sum(), critic(torch.randn(ROWS, WIDTH)).sum()
        for loss in losses:
            loss.backward()
        watcher.step()
    memory = watcher.report.memory
    assert memory.by_module == dict.fromkeys([*(f"generator.{index}" for index in range(4)), "critic.0"], HIDDEN)
    assert memory.parts["other_tensors"] == pytest.approx(storage_bytes(average.parameters()), abs=16)


def test_a_tensor_that_is_kept_on_a_parameter_counts_among_the_others():
    model = block()
    model[0].weight.master_copy = torch.zeros(1000)
    with Watcher() as watcher:
        model(torch.randn(ROWS, WIDTH)).sum().backward()
        watcher.step()
    parts = watcher.report.memory.parts
    assert parts["parameters"] == parts["gradients"] == storage_bytes(model.parameters())
    assert parts["other_tensors"] == pytest.approx(4000, abs=16)


def test_lightning_gives_the_modules_own_paths_and_the_data_set_is_no_activation():
    class Queued(Job):
        def prepare(self):
            self.queue = torch.zeros(1000, 100)
            self.head.requires_grad_(False)

    memory = watch(Queued(), 1).memory
    batch = 32 * 16 * 4
    assert memory.by_module == {"": pytest.approx(32 * 512 * 4, rel=0.01), "encoder": batch}
    assert memory.parts["other_tensors"] == pytest.approx(400_000 + 24 * batch, rel=0.01)
    assert (memory.parts["gradients"], memory.parts["optimizer"]) == (17 * 512 * 4, 0)
    assert Report.load("gradleak/report.json").memory == memory


def test_evaluation_saves_nothing():
    monitor = LeakMonitor()
    trainer_for(monitor).validate(Validated(), batches(3), verbose=False)
    parts = monitor.report.memory.parts
    assert (parts["activations"], parts["gradients"], parts["parameters"]) == (0, 0, (18 * 512 + 1) * 4)


def test_compiled_code_is_measured_whole_and_compiles_as_it_would_alone():
    from torch._dynamo.utils import counters

    def run(watcher):
        torch._dynamo.reset()
        counters.clear()
        model = nn.Sequential(torch.compile(block(), backend="aot_eager", fullgraph=True), nn.Sigmoid())
        with watcher:
            # The second size makes the graph dynamic, and the others must then need no other.
            for rows in (8, 9, ROWS, 11, 12):
                model(torch.randn(rows, WIDTH)).sum().backward()
                watcher.step()
        return dict(counters["frames"]), dict(counters["stats"]), dict(counters["graph_break"])

    watcher = Watcher()
    assert run(watcher) == run(mock.MagicMock())
    memory = watcher.report.memory
    assert (memory.parts["activations"], memory.by_module["1"]) == (5 * HIDDEN, HIDDEN)


def per_sample_gradients(model, x):
    def loss_of(weights, row):
        return torch.func.functional_call(model, weights, row).sum()

    gradients = torch.func.vmap(torch.func.grad(loss_of), (None, 0))(dict(model.named_parameters()), x)
    return sum(tensor.square().sum() for tensor in gradients.values())


def gradient_penalty(model, x):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    return slope.square().sum()


def offloaded(model, x):
    with torch.autograd.graph.save_on_cpu():
        return model(x).sum()


def nested(model, x):
    return model[0](torch.nested.as_nested_tensor([x[:2], x[2:5]])).to_padded_tensor(0).sum()


ODD_STEPS = {
    "torch.func": per_sample_gradients,
    "double backward": gradient_penalty,
    "saved-tensor hooks": offloaded,
    "nested tensors": nested,
    "sparse tensors": lambda model, x: torch.sparse.mm(x.T.relu().to_sparse(), model(x)).sum(),
    "jit.trace": lambda model, x: torch.jit.trace(model, x)(x).sum(),
    "fx": lambda model, x: torch.fx.symbolic_trace(model)(x).sum(),
    "a lazy module": lambda model, x: nn.LazyLinear(3)(model(x)).sum(),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ODD_STEPS)
def test_an_odd_step_is_measured_and_gives_the_same_gradients(name):
    def gradients(watcher):
        torch.manual_seed(0)
        model = block()
        with watcher:
            ODD_STEPS[name](model, torch.randn(16, WIDTH)).backward()
            watcher.step()
        return [tensor.grad.tolist() for tensor in model.parameters() if tensor.grad is not None]

    watcher = Watcher()
    assert gradients(watcher) == gradients(mock.MagicMock())
    assert watcher.report.memory.parts["activations"] > 0


def test_a_first_step_that_runs_too_much_python_gives_way_to_the_second(monkeypatch):
    monkeypatch.setattr(meter, "_FIRST_STEP_CALLS", 2048)
    model, traced = block(), []

    def loss_of(x):
        for _ in range(5000):
            (lambda: None)()
        traced.append("CallTracer" in repr((sys.gettrace(), sys.getprofile())))
        return model(x).sum()

    assert train(model, loss_of).parts["activations"] == 4 * HIDDEN
    assert traced == [False, True, False]


def test_nothing_is_put_on_the_model_and_nothing_stays():
    model, outputs = block(), []

    def loss_of(x):
        copy.deepcopy(model)
        assert b"gradleak" not in pickle.dumps(model)
        assert all(output() is None for output in outputs)
        outputs.append(weakref.ref(hidden := model[:2](x)))
        return model[2:](hidden).sum()

    before = sys.gettrace(), sys.getprofile()
    gc.disable()
    try:
        train(model, loss_of)
    finally:
        gc.enable()
    assert (sys.gettrace(), sys.getprofile()) == before


@pytest.mark.parametrize("taken", [(sys.settrace,), (sys.settrace, sys.setprofile)])
def test_a_debugger_keeps_its_hooks(taken):
    def theirs(*_):
        pass

    before = sys.gettrace()
    try:
        for install in taken:
            install(theirs)
        parts = train(block()).parts
        assert (sys.gettrace(), sys.getprofile()) == (theirs, theirs if len(taken) == 2 else None)
    finally:
        sys.settrace(before)
        sys.setprofile(None)
    assert parts.get("activations") == (4 * HIDDEN if len(taken) == 1 else None)
    assert parts["parameters"] == 2 * 65 * WIDTH * 4


class TellsOfTracing(Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        for _ in range(2000):
            (lambda: None)()
        return "CallTrace" in repr((sys.gettrace(), sys.getprofile()))


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
def test_a_worker_that_is_forked_in_the_traced_step_drops_the_trace():
    with Watcher():
        assert not next(iter(DataLoader(TellsOfTracing(), num_workers=1, multiprocessing_context="fork")))


@pytest.mark.usefixtures("forgiving")
def test_a_fault_in_the_trace_does_not_reach_the_users_code(monkeypatch):
    monkeypatch.setattr(recording, "look_into", lambda _: 1 / 0)
    with pytest.warns(RuntimeWarning, match="tracing a step failed") as caught:
        parts = train(block()).parts
    assert (len(caught), "activations" in parts, "parameters" in parts) == (1, False, True)


SHARDED = """
import json, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from gradleak import Watcher

dist.init_process_group("gloo")
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(3)))
for module in (*model[:2], model):
    fully_shard(module)
optimizer = torch.optim.Adam(model.parameters())
with Watcher() as watcher:
    for _ in range(2):
        model(torch.randn(16, 256)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        watcher.step()
if dist.get_rank() == 0:
    print(json.dumps(watcher.report.to_dict()["memory"]))
dist.barrier()
"""


@pytest.mark.skipif(torch.__version__ < "2.6", reason="needs fully_shard")
def test_a_rank_counts_its_own_shards(tmp_path):
    (tmp_path / "sharded.py").write_text(SHARDED)
    result = run_ranks("sharded.py")
    assert result.returncode == 0, result.stderr
    memory, shards = json.loads(result.stdout), 3 * 128 * 256 * 4
    expected = {"parameters": shards, "gradients": shards, "optimizer": 2 * shards, "activations": 3 * 16 * 256 * 4}
    assert {name: memory["parts"][name] for name in expected} == pytest.approx(expected, rel=0.01)
    assert memory["by_module"].keys() == {"0", "1", "2"}
