import collections
import threading

import numpy as np
import pytest
import torch
from mechanisms import CarriedState
from support import Hoarder, Job, only, watch
from torch.overrides import TorchFunctionMode

from gradleak.heap import objects, sizes
from gradleak.heap.roots import Roots
from gradleak.heap.snapshot import Snapshot
from gradleak.heap.user_code import UserCode

CALLS = []


def snapshot_of(**roots):
    user_code = UserCode(())
    user_code.namespaces = list
    return Snapshot(Roots(roots), user_code)


def tensor_bytes(snapshot, root):
    return sum(place.size.cpu_bytes for path, place in snapshot.places.items() if path.startswith(root))


def booby_trapped(base, *names):
    def trap(name):
        def method(*_, **__):
            CALLS.append(name)
            raise AssertionError(name)

        return method

    traps = {name: trap(name) for name in ("__getattr__", "__repr__", "__str__", "__bool__", "__sizeof__", *names)}
    properties = {name: property(trap(name)) for name in ("__class__", "value", "grad", "grad_fn", "requires_grad")}
    return type(base)("Trapped", (base,), {**traps, **properties})


def test_only_threads_that_are_running_count():
    is_done = threading.Event()
    ended, running = threading.Thread(), threading.Thread(target=is_done.wait)
    ended.start()
    ended.join()
    running.start()
    places = snapshot_of(ended=ended, running=running).places
    is_done.set()
    running.join()
    assert (places["ended"].size.threads, places["running"].size.threads) == (0, 1)


def test_runs_no_user_code():
    class Meta(type):
        def __getattr__(cls, name):
            CALLS.append(name)
            raise AttributeError(name)

    class Mode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            CALLS.append(func)
            return func(*args, **(kwargs or {}))

    container = ("__len__", "__iter__", "__getitem__", "__reversed__", "items", "values")
    plain = booby_trapped(object, "__getattribute__", "__eq__")()
    object.__setattr__(plain, "inner", torch.ones(10))
    things = {
        "plain": plain,
        "list": booby_trapped(list, *container)([torch.ones(10)] * 300),
        "dict": booby_trapped(dict, *container)(a=torch.ones(10)),
        "deque": booby_trapped(collections.deque, *container)([torch.ones(10)]),
        "keyed": {booby_trapped(object)(): torch.ones(10)},
        "tensor": torch.ones(10).as_subclass(booby_trapped(torch.Tensor, "untyped_storage")),
        "array": np.ones(3).view(booby_trapped(np.ndarray)),
        "meta": Meta("Odd", (), {})(),
    }
    CALLS.clear()
    with Mode():
        snapshot = snapshot_of(things=things)
    assert CALLS == []
    assert tensor_bytes(snapshot, "things") == 6 * 40


def test_copes_with_unusual_tensors():
    class Wrapper(torch.Tensor):
        @staticmethod
        def __new__(cls, inner):
            wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape)
            wrapper.inner = inner
            return wrapper

        @classmethod
        def __torch_dispatch__(cls, *_):
            raise AssertionError("dispatched")

    with torch.inference_mode():
        inference = torch.ones(5)
    snapshot = snapshot_of(
        coo=torch.eye(4).to_sparse(),
        csr=torch.eye(4).to_sparse_csr(),
        meta=torch.empty(10**9, device="meta"),
        nested=torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
        wrapper=Wrapper(torch.ones(7)),
        lazy=torch.nn.LazyLinear(3),
        inference=inference,
        mkldnn=torch.ones(3).to_mkldnn() if torch.backends.mkldnn.is_available() else None,
    )
    sizes = {name: tensor_bytes(snapshot, name) for name in ("coo", "meta", "nested", "wrapper", "lazy", "inference")}
    assert sizes == {"coo": 2 * 4 * 8 + 4 * 4, "meta": 0, "nested": 20, "wrapper": 28, "lazy": 0, "inference": 20}
    assert tensor_bytes(snapshot, "csr") >= 5 * 8 + 4 * 8 + 4 * 4


def test_a_long_container_is_estimated_from_a_sample():
    shared = torch.ones(1000)
    snapshot = snapshot_of(rows=[(torch.ones(10), shared[:1]) for _ in range(20_000)])
    assert snapshot.places["rows"].size.cpu_bytes == pytest.approx(20_000 * 40 + 4000, rel=0.001)
    assert snapshot.sizer.visited < 5_000


def test_an_object_is_estimated_from_its_heaviest_container_and_not_its_longest():
    class Table:
        __array__ = None

    table = Table()
    table.rows, table.bookkeeping = [torch.ones(1000) for _ in range(300)], [None] * 5_000
    user_code = UserCode(())
    user_code.namespaces, user_code.owns_class = list, lambda _: False
    place = Snapshot(Roots({"table": table}), user_code).places["table"]
    assert (place.items, place.per_item.cpu_bytes) == (300, pytest.approx(4000))


def test_a_leak_is_named_beside_millions_of_objects():
    job = Hoarder()
    job.records = [str(number) for number in range(5_000_000)]
    assert only(watch(job, 40)).culprit == "pl_module.kept"


def test_says_when_it_has_hit_its_bound(monkeypatch):
    monkeypatch.setattr(sizes, "MOST_OBJECTS", 10)
    finding = only(watch(Hoarder(), 100))
    assert "may have been missed" in str(finding)
    assert not finding.confirmed


def test_the_users_own_name_wins():
    class Owner(torch.nn.Module):
        pass

    owner, log = Owner(), [torch.ones(1)]
    owner.register_forward_hook(lambda *_: log)
    owner.inner = Owner()
    owner.inner.nested = {"log": log}
    assert [path for path, place in snapshot_of(m=owner).places.items() if place.obj is log] == [
        "m.inner.nested['log']"
    ]


def test_library_code_that_a_users_class_borrows_is_not_read_as_the_users():
    # The methods of a named tuple come from a file that has a `state.pop()` of its own.
    job = CarriedState()
    job.shape = collections.namedtuple("Shape", "rows columns")(32, 16)
    assert collections.__file__ not in str(only(watch(job, 50, patience=40)))


@pytest.mark.parametrize("length", [3, 20, 300])
def test_a_container_that_another_thread_empties_at_the_worst_moment(monkeypatch, length):
    rows, measure = [[number] for number in range(length)], objects.length

    def length_and_then_clear(obj, shape):
        count = measure(obj, shape)
        rows.clear()
        return count

    monkeypatch.setattr(objects, "length", length_and_then_clear)
    assert tensor_bytes(snapshot_of(rows=rows, other=torch.ones(10)), "other") == 40


@pytest.mark.parametrize(("lists", "records"), [(20, 300), (32, 32), (500, 40)])
def test_a_data_set_on_the_module_does_not_hide_the_leak_beside_it(lists, records):
    class Deep(Job):
        def prepare(self):
            rows = [[{"ids": list(range(1000 + i, 1032 + i))} for i in range(records)] for _ in range(lists)]
            self.tasks = {f"task{index}": task for index, task in enumerate(rows)}
            self.head.inner = torch.nn.Module()
            self.head.inner.meter = torch.nn.Module()
            self.head.inner.meter.losses = []

        def after(self, loss, hidden):
            self.head.inner.meter.losses.append(loss)

    assert only(watch(Deep(), 30)).culprit == "pl_module.head.inner.meter.losses"
