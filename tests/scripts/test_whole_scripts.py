"""The product as it is shipped: whole scripts under the real command, with the real clock and nothing patched."""

import sys
from pathlib import Path

import pytest
from support import only, run_python

from gradleak import Report

JOBS = Path(__file__).with_name("jobs")
LEAKS = {
    "sampling": ("x", "no_grad"),
    "embeddings": ("index", "clone_view"),
    "listeners": ("listeners", "release_models"),
    "futures": ("pending", "clear_or_bound"),
    "tasks": ("running", "clear_or_bound"),
    "hooks": ("model[1]._forward_hooks", "remove_hook"),
    "two_lines": ("log", "store_item"),
    "errors": ("failures", "store_error_text"),
    "comprehension": ("<unnamed list>", "no_grad"),
    "summed": ("graphs that no backward uses", "no_grad"),
    "sweep": ("<unnamed dict>", "release_models"),
    "epoch": ("<unnamed list>", "store_item"),
    "per_thread": ("local", "clear_or_trim"),
    "parameter_groups": ("optimizer.state", "reuse_parameters"),
    "context": ("spans", "clear_or_trim"),
    "cycles": ("a Python reference cycle", "break_cycle"),
    "deep_in_a_library": ("json.state.logs.by_name['outputs']", "no_grad"),
    "renewed_hooks": ("layer._forward_hooks", "remove_hook"),
    "search_tree": ("root", "clear_or_trim"),
    "trie": ("cache.root.children", "bound_cache"),
    "closure": ("jobs", "bound_cache"),
    "module_keys": ("activations", "release_models"),
    "service": ("service.sessions", "bound_cache"),
    "scored_pool": ("pool", "no_grad"),
    "producer": ("frames.queue", "drain_queue"),
    "table": ("log", "detach_after_step"),
    "views": ("targets", "clear_or_bound"),
    "summed_in_training": ("tensors held by a library", "find_cpp_owner"),
    "history": ("history", "clear_or_trim"),
    "failed_jobs": ("failures", "store_error_text"),
    "per_user": ("history", "bound_cache"),
    "freed_at_exit": ("previews", "clear_or_bound"),
}


def watched(name, *arguments):
    result = run_python("-m", "gradleak", "run", "--on-leak", "stop", JOBS / f"{name}.py", *arguments)
    assert result.returncode == 0, result.stderr
    assert "--fixed" not in arguments or "Fix:" not in result.stderr, result.stderr
    return Report.load("gradleak/report.json")


@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_gets_its_holder_its_fix_and_every_line(name):
    finding = only(watched(name))
    assert (finding.culprit, finding.fix_id) == LEAKS[name], str(finding)
    lines = (JOBS / f"{name}.py").read_text().splitlines()
    for number, line in enumerate(lines, 1):
        assert not line.endswith("<- here") or f"{name}.py:{number} " in str(finding), str(finding)


@pytest.mark.parametrize("name", [*LEAKS, *(path.stem for path in sorted(JOBS.glob("healthy_*.py")))])
def test_a_corrected_or_healthy_script_is_quiet(name):
    report = watched(name, "--fixed")
    assert (report.findings, report.steps > 0) == ([], True), str(report)


@pytest.mark.parametrize("way", ["kept", "arrays", "arrays by name", "lists", "tuple", "summed for one backward"])
def test_what_the_interpreter_is_gathering_is_no_leak(way):
    report = watched("healthy_comprehensions", way, "--fixed")
    assert (report.findings, report.steps > 0) == ([], True), str(report)


def test_large_results_get_a_clause_and_no_all_clear():
    report = watched("healthy_predictions")
    assert (report.findings, ["outputs" in clause for clause in report.unchecked]) == ([], [True]), str(report)


def test_a_tuple_that_a_library_lengthens_is_named_and_is_no_leak():
    pytest.importorskip("transformers")
    report = watched("beam_scores")
    assert report.findings == [], str(report)
    # The key-value cache also grows and is released, and the search may meet it first.
    assert "_beam_search().all_scores" in [gone.culprit for gone in report.released]


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="there the collector has no full collections to wait for")
def test_garbage_that_waits_for_a_full_collection_is_no_native_leak():
    report = watched("old_garbage")
    assert (report.findings, ["garbage" in clause for clause in report.unchecked]) == ([], [True]), str(report)
    result = run_python("-m", "gradleak", "run", "--max-growth", "100MiB", JOBS / "old_garbage.py")
    assert only(Report.load("gradleak/report.json")).fix_id == "collect_garbage", result.stderr


def test_graphs_that_autograd_grad_needs_do_not_get_no_grad():
    finding = only(watched("second_order"))
    assert (finding.culprit, finding.fix_id == "no_grad") == ("total", False), str(finding)


def test_old_models_that_are_freed_only_at_the_end_are_not_called_released():
    report = watched("listeners", "--tidy")
    assert (only(report).fix_id, report.released) == ("release_models", []), str(report)


def test_a_full_heap_of_graphs_is_not_called_released():
    report = watched("full_heap")
    assert (only(report).culprit, report.released) == ("heap", []), str(report)


def test_a_comprehension_is_mended_at_its_item():
    assert only(watched("epoch")).fixed_source == "scores = [step().item() for _ in range(200)]  # <- here"


def test_an_item_is_not_called_released_when_its_container_gets_too_long_to_name_it():
    report = watched("filling_hooks")
    assert (only(report).culprit, report.released) == ("model[0]._forward_hooks", []), str(report)


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_a_key_value_cache_that_runs_out_of_memory_is_one_finding_with_its_own_fix():
    pytest.importorskip("transformers")
    run_python("-m", "gradleak", "run", JOBS / "generation.py")
    report = Report.load("gradleak/report.json")
    (finding,) = (finding for finding in report.findings if finding.fix_id == "generate_less")
    assert (report.cause.facts["leak"]["finding"]["culprit"], report.released) == (finding.culprit, []), str(report)
    assert report.memory.parts["other_tensors"] >= finding.bytes_so_far
    assert not watched("generation", "--fixed").findings


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_a_comprehension_that_the_error_has_emptied_is_still_its_cause():
    run_python("-m", "gradleak", "run", JOBS / "too_many_results.py")
    report = Report.load("gradleak/report.json")
    assert (report.cause.facts["leak"]["finding"]["culprit"], report.released) == ("<unnamed list>", []), str(report)


def test_a_table_whose_earlier_items_grow_gets_its_whole_rate():
    assert only(watched("per_user")).bytes_per_step == pytest.approx(100 * 256 * 4, rel=0.25)


def test_what_torchscript_has_saved_counts_in_the_rate():
    two_activations = 2 * 256 * 512 * 4
    assert two_activations / 2 < only(watched("scripted")).bytes_per_step < 3 * two_activations
